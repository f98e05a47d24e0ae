import pandas as pd


def everything_in(folder):
    """The name and the content of every file, as text."""
    return "\n".join(
        f"{path.relative_to(folder)}\n"
        + (pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_bytes().decode(errors="ignore"))
        for path in folder.rglob("*")
        if path.is_file()
    )
