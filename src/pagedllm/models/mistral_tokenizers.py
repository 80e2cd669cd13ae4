"""Mistral's own tokenizers, as ones that are built on the tokenizers library."""

import tempfile
from pathlib import Path
from typing import Any

from transformers.integrations import mistral

from pagedllm.errors import UnsupportedError

_FILE = "tekken.json"


def converted(tokenizer: Any) -> Any:
    """Any other tokenizer is returned as it is."""
    if type(tokenizer).__name__ == "MistralCommonBackend":  # importing it needs mistral-common
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            if (file := next(Path(folder).glob("*.json"), None)) is None:
                raise UnsupportedError(
                    "LLM cannot use mistral-common's SentencePiece tokenizers. Leave out tokenizer=."
                )
            return _from_file(file.rename(file.with_name(_FILE)), tokenizer.name_or_path)
    # Without mistral-common, transformers reads only the words of that file, and knows no BOS or EOS.
    if str(getattr(tokenizer, "vocab_file", "")).endswith(_FILE) and tokenizer.eos_token is None:
        return _from_file(Path(tokenizer.vocab_file), tokenizer.name_or_path)
    return tokenizer


def _from_file(file: Path, name: str) -> Any:
    tokenizer = mistral.convert_tekken_tokenizer(str(file))
    tokenizer.add_bos_token = True  # mistral-common begins every text with it, and the conversion forgets that
    tokenizer.name_or_path = name
    return tokenizer
