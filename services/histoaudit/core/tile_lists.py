"""Tile lists: how one stage tells another which stored tiles to work on."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.packs import PackedImages, locator_columns, put_pack
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.stages import Manifest, Product
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table_and_facts, put_table

TILE_VARIANTS = ("tile", "ink_removed", "ink_sham")  # all three are the same image where a tile has no ink
DONORS = ("donor", "sham_donor")
MASK_IMAGES = ("mask", "types")  # instance numbers, and each pixel's type
TILE_COLUMNS = ["x", "y", *locator_columns("tile")]


def put_tile_list(
    store: Store, tiles: pd.DataFrame, recipe: TileRecipe, extra: Sequence[str] = (), types: Sequence[str] = ()
) -> str:
    """Keep only the columns that the reader needs, so that others cannot make it compute again.

    `types` names the numbers in its "types" images.
    """
    facts = {"recipe": recipe.model_dump(mode="json"), "types": list(types)}
    slide = store.common_slide(tiles["tile_object"].unique())
    return put_table(store, tiles[[*TILE_COLUMNS, *extra]], "tile_list", slide, **facts)


def require_recipe(needed: TileRecipe, found: TileRecipe) -> None:
    if needed != found:
        raise InputError(
            f"The model was trained on tiles cut as ({needed}), but these are ({found}). "
            "Tile the slides with the model's recipe.",
            "recipe_mismatch",
        )


@dataclass(frozen=True)
class TileList:
    store: Store
    table: pd.DataFrame
    recipe: TileRecipe
    types: tuple[str, ...]

    @classmethod
    def read(cls, store: Store, key: str, needs: Sequence[str] = ()) -> TileList:
        table, facts = get_table_and_facts(store, key, "tile_list")
        if missing := [column for column in needs if column not in table.columns]:
            raise InputError(f"{key}: the tile list has no column {', '.join(missing)}.", "wrong_kind")
        if table.empty:
            raise InputError(f"{key}: the tile list is empty.", "no_tiles")
        return cls(store, table, TileRecipe.model_validate(facts["recipe"]), tuple(facts.get("types", ())))

    def __len__(self) -> int:
        return len(self.table)

    def images(self, name: str = "tile") -> PackedImages:
        return PackedImages(self.store, self.table, name)

    def require_recipe(self, recipe: TileRecipe) -> None:
        require_recipe(recipe, self.recipe)

    def put_derived(
        self, names: Sequence[str], images: Iterable[Sequence[bytes]]
    ) -> tuple[dict[str, str], pd.DataFrame]:
        """Store an image of each name for each tile, each slide's under that slide. Returns packs and locators."""
        sources = zip(self.table["tile_object"], self.table["x"], self.table["y"], images, strict=True)
        packs, locators = {}, []
        for number, (source, run) in enumerate(itertools.groupby(sources, key=lambda row: row[0])):
            rows = ({"x": x, "y": y, "image": image} for _, x, y, of_tile in run for image in of_tile)
            packs[f"pack_{number}"], located = put_pack(self.store, rows, "image", self.store.slide_of(source))
            locators.append(located)
        in_turn = pd.concat(locators)
        by_name = [
            in_turn[place :: len(names)].set_axis(locator_columns(name), axis=1).reset_index(drop=True)
            for place, name in enumerate(names)
        ]
        return packs, pd.concat(by_name, axis=1)

    def indexed(self, packs: dict[str, str], index: pd.DataFrame, **summary: object) -> Product:
        return Product({"index": put_table(self.store, index, "image_index"), **packs}, summary)


def object_columns(tiling: Manifest) -> dict[str, str]:
    """What a slide's grid lacks to locate its tiles, or the features that its file gave."""
    if "tiles" in tiling.objects:
        return {f"{name}_object": tiling.objects["tiles"] for name in TILE_VARIANTS}
    return {"features_object": tiling.objects["features"]}
