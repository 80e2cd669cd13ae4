"""Printing and saving each result as it comes, so that a run that is cut off keeps what it had."""

import json
from functools import reduce
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, folder: Path | None) -> None:
        self.results: dict[str, Any] = {}
        self._folder = folder
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)

    def say(self, line: str) -> None:
        print(line, flush=True)

    def get(self, keys: tuple[str, ...]) -> Any:
        return reduce(dict.__getitem__, keys, self.results)

    def put(self, keys: tuple[str, ...], value: Any) -> None:
        place = self.results
        for key in keys[:-1]:
            place = place.setdefault(key, {})
        place[keys[-1]] = value
        if self._folder is not None:
            partial = self._folder / "results.json.partial"
            partial.write_text(json.dumps(self.results, indent=1) + "\n")
            partial.replace(self._folder / "results.json")
