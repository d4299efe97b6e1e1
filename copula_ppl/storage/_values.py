"""The values of Python, NumPy and pandas that settings, names and levels can be, each as simpler parts."""

import datetime as dt
import uuid
from collections import OrderedDict
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd


class Codec(NamedTuple):
    """A type, a function from its values to simpler ones, and the inverse of that."""

    type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_BIT_GENERATORS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}


def get_codec_tag(value: Any) -> str | None:
    """Return the key in `CODECS` for `value`. Subclasses of Python's types have none: they would lose their type."""
    if type(value) in _TAGS:
        return _TAGS[type(value)]
    if isinstance(value, np.ndarray):
        return "object_array" if value.dtype == object else None
    if isinstance(value, np.generic):
        return None if isinstance(value, np.void) else "scalar"
    return "index" if isinstance(value, pd.Index) else None


def _encode_mapping(mapping: dict) -> list:
    return [list(pair) for pair in mapping.items()]


def _encode_scalar(value: np.generic) -> list:
    little_endian_array = np.asarray(value, value.dtype.newbyteorder("<"))
    return [little_endian_array.dtype.str, little_endian_array.tobytes().hex()]


def _decode_object_array(parts: list) -> np.ndarray:
    shape, items = parts
    return np.fromiter(items, object, len(items)).reshape(shape)


def _encode_time_zone(value: dt.datetime | dt.time) -> Any:
    """Return a time zone's name in the IANA database, or its offset if it has none."""
    zone = value.tzinfo
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or value.utcoffset()


def _decode_time_zone(parts: Any) -> dt.tzinfo | None:
    return None if parts is None else ZoneInfo(parts) if isinstance(parts, str) else dt.timezone(parts)


def _create_time_codec(cls: Any) -> Codec:
    return Codec(
        cls,
        lambda value: [value.replace(tzinfo=None).isoformat(), _encode_time_zone(value), value.fold],
        lambda parts: cls.fromisoformat(parts[0]).replace(tzinfo=_decode_time_zone(parts[1]), fold=parts[2]),
    )


def _decode_timestamp(parts: list) -> pd.Timestamp:
    naive_timestamp = pd.Timestamp(parts[0])
    zone = _decode_time_zone(parts[1])
    return naive_timestamp if zone is None else naive_timestamp.tz_localize("UTC").tz_convert(zone)


def _encode_column(column: pd.Series | pd.Index) -> list:
    """Return a column's values, and the name of its dtype if that is a pandas extension."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return [column.array, None]
    if isinstance(column.dtype, np.dtype):
        return [column.to_numpy(), None]
    return [column.tolist(), str(column.dtype)]


def _decode_column(parts: list) -> pd.Series:
    values, dtype = parts
    return pd.Series(values, dtype=dtype or values.dtype)


def _decode_frame(parts: list) -> pd.DataFrame:
    columns, index, names = parts
    frame = pd.DataFrame(dict(enumerate(map(_decode_column, columns))), pd.RangeIndex(len(index)))
    return frame.set_axis(index).set_axis(names, axis=1)


def _encode_generator(generator: np.random.Generator) -> list:
    seed_sequence = generator.bit_generator.seed_seq  # `spawn` reads it.
    return [
        generator.bit_generator.state,
        seed_sequence.state if isinstance(seed_sequence, np.random.SeedSequence) else None,
    ]


def _decode_generator(parts: list) -> np.random.Generator:
    state, seed_state = parts
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seed_state) if seed_state else 0)
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def _decode_random_state(state: dict) -> np.random.RandomState:
    random_state = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]](0))
    random_state.set_state(state)
    return random_state


CODECS: dict[str, Codec] = {
    "tuple": Codec(tuple, list, tuple),
    "dict": Codec(dict, _encode_mapping, dict),
    "ordered_dict": Codec(OrderedDict, _encode_mapping, OrderedDict),
    "set": Codec(set, list, set),
    "frozenset": Codec(frozenset, list, frozenset),
    "range": Codec(range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    "slice": Codec(slice, lambda value: [value.start, value.stop, value.step], lambda parts: slice(*parts)),
    "float": Codec(float, repr, float),
    "complex": Codec(complex, repr, complex),
    "bytes": Codec(bytes, bytes.hex, bytes.fromhex),
    "decimal": Codec(Decimal, str, Decimal),
    "fraction": Codec(Fraction, str, Fraction),
    "uuid": Codec(uuid.UUID, str, uuid.UUID),
    "date": Codec(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "datetime": _create_time_codec(dt.datetime),
    "time": _create_time_codec(dt.time),
    "timedelta": Codec(
        dt.timedelta, lambda value: [value.days, value.seconds, value.microseconds], lambda parts: dt.timedelta(*parts)
    ),
    "scalar": Codec(np.generic, _encode_scalar, lambda parts: np.frombuffer(bytes.fromhex(parts[1]), parts[0])[0]),
    "object_array": Codec(np.object_, lambda value: [list(value.shape), list(value.flat)], _decode_object_array),
    "generator": Codec(np.random.Generator, _encode_generator, _decode_generator),
    "random_state": Codec(np.random.RandomState, lambda value: value.get_state(legacy=False), _decode_random_state),
    "na": Codec(type(pd.NA), lambda value: None, lambda parts: pd.NA),
    "nat": Codec(type(pd.NaT), lambda value: None, lambda parts: pd.NaT),
    "timestamp": Codec(
        pd.Timestamp, lambda value: [value.to_datetime64(), _encode_time_zone(value)], _decode_timestamp
    ),
    "duration": Codec(pd.Timedelta, pd.Timedelta.to_timedelta64, pd.Timedelta),
    "period": Codec(
        pd.Period,
        lambda value: [value.ordinal, value.freqstr],
        lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    ),
    "interval": Codec(
        pd.Interval, lambda value: [value.left, value.right, value.closed], lambda parts: pd.Interval(*parts)
    ),
    "categorical": Codec(
        pd.Categorical,
        lambda value: [value.codes, value.categories, value.ordered],
        lambda parts: pd.Categorical.from_codes(*parts),
    ),
    "index": Codec(
        pd.Index,
        lambda value: [_encode_column(value), value.name],
        lambda parts: pd.Index(column := _decode_column(parts[0]), column.dtype, name=parts[1], tupleize_cols=False),
    ),
    "range_index": Codec(
        pd.RangeIndex,
        lambda value: [value.start, value.stop, value.step, value.name],
        lambda parts: pd.RangeIndex(*parts[:3], name=parts[3]),
    ),
    "multi_index": Codec(
        pd.MultiIndex,
        lambda value: [list(value.levels), list(value.codes), list(value.names)],
        lambda parts: pd.MultiIndex(*parts[:2], names=parts[2]),
    ),
    "series": Codec(
        pd.Series,
        lambda value: [_encode_column(value), value.index, value.name],
        lambda parts: _decode_column(parts[0]).set_axis(parts[1]).rename(parts[2]),
    ),
    "frame": Codec(
        pd.DataFrame,
        lambda value: [[_encode_column(column) for _, column in value.items()], value.index, value.columns],
        _decode_frame,
    ),
}
"""By the key that marks it in a file. Keys and parts belong to the format: add to them, and change none."""

_TAGS = {codec.type: tag for tag, codec in CODECS.items()}
