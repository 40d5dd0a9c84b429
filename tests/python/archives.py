"""Takes a .pt2 archive of torch 2.9 or later apart, so that a test can change it."""

import json
import zipfile
from pathlib import Path

UINT8, FLOAT32 = 1, 7
PROGRAM = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"


class Archive:
    """`members` maps names without the top folder to bytes, or for JSON to its parsed value."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as file:
            self.members = {name.split("/", 1)[1]: file.read(name) for name in file.namelist()}
        for name, data in self.members.items():
            if name.endswith(".json"):
                self.members[name] = json.loads(data)

    @property
    def program(self):
        return self.members[PROGRAM]

    @property
    def graph(self):
        return self.program["graph_module"]["graph"]

    @property
    def weights(self):
        return self.members[WEIGHTS]["config"]

    def objects(self):
        """Every object in the archive's JSON, at any depth."""
        pending = list(self.members.values())
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                yield value
                pending += value.values()
            elif isinstance(value, list):
                pending += value

    def operators(self):
        """Names such as "add.Tensor" and "relu", those in subgraphs too."""
        targets = (node["target"] for node in self.objects() if "target" in node)
        return {
            target.removeprefix("torch.ops.").removeprefix("aten.").removesuffix(".default")
            for target in targets
        }

    def save(self, path, compression=zipfile.ZIP_STORED, folder="model"):
        with zipfile.ZipFile(path, "w", compression) as file:
            for name, value in self.members.items():
                data = value if isinstance(value, bytes) else json.dumps(value)
                file.writestr(f"{folder}/{name}", data)
        return Path(path)
