"""Frames and other plain values as arrays, by the file format's codecs. Decoding instantiates no stored class."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from copula_ppl.storage._objects import Encoder
from copula_ppl.storage._values import CODECS


def encode_plain_value(value: object, name: str) -> list[np.ndarray]:
    """Return the bytes of the JSON of `value`, and then the arrays that it refers to. `name` names it in errors."""
    encoder = Encoder()
    try:
        document = json.dumps(encoder.encode(value, name))
    except ValueError as error:
        raise ValueError(f"{name} may hold only numbers, strings, dates and tuples of them. {error}") from None
    return [np.frombuffer(document.encode(), np.uint8), *encoder.arrays]


def decode_plain_value(arrays: Sequence[np.ndarray]) -> Any:
    """Invert `encode_plain_value`."""

    def decode_node(node: dict[str, Any]) -> object:
        [(kind, parts)] = node.items()
        if kind == "array":
            return arrays[1 + parts]
        if kind not in CODECS:
            raise ValueError(f"Expected numbers, strings, dates and frames, got a value of the kind {kind!r}.")
        return CODECS[kind].decode(parts)

    return json.loads(arrays[0].tobytes(), object_hook=decode_node)
