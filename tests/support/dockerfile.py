"""What each target of deploy/Dockerfile ends up with."""

import json
import re
import shlex
from dataclasses import dataclass, field

from tests.support.needs import ROOT


@dataclass
class Stage:
    base: str = ""
    instructions: list = field(default_factory=list)  # those of its bases first

    def last(self, verb):
        return next((text for each, text in reversed(self.instructions) if each == verb), None)

    @property
    def command(self):
        return json.loads(self.last("ENTRYPOINT")) + json.loads(self.last("CMD"))

    @property
    def environment(self):
        return dict(
            pair.split("=", 1) for verb, text in self.instructions if verb == "ENV" for pair in shlex.split(text)
        )

    @property
    def extras(self):
        runs = "\n".join(text for verb, text in self.instructions if verb == "RUN")
        return {extra for listed in re.findall("install-extras (.*)", runs) for extra in listed.split()}


def targets():
    """The stages that run something."""
    stages, stage = {}, Stage()
    for verb, text in re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")):
        if verb == "FROM":
            base, name = text.split(" AS ")
            stage = stages[name] = Stage(base, list(stages.get(base, Stage()).instructions))
        else:
            stage.instructions.append((verb, text))
    return {name: stage for name, stage in stages.items() if stage.last("CMD")}
