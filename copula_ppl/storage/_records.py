"""The content of a file as plain records, which migrations rewrite before any class is instantiated."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from copula_ppl.storage._values import CODECS


@dataclass(eq=False)
class Record:
    """One stored object.

    Attributes
    ----------
    tag
        The registered tag, or the signature of a user's subclass.
    fields, attributes
        The constructor's parameters and the fitted attributes, by name. Values may hold further records.
    """

    tag: str
    is_user_class: bool
    fields: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    def rename_fields(self, new_names: dict[str, str | None]) -> None:
        """Rename the fields and attributes in `new_names`, and remove those whose new name is None."""
        self.fields, self.attributes = (
            {new_name: value for name, value in values.items() if (new_name := new_names.get(name, name))}
            for values in (self.fields, self.attributes)
        )


class UserFunctionReference:
    """The placeholder of the user's NumPyro function."""


@dataclass(frozen=True)
class UserLearnerReference:
    """The placeholder of one of the user's scikit-learn regressors, by its index among them."""

    index: int


@dataclass
class Content:
    """A parsed file.

    Attributes
    ----------
    records
        Every record that was parsed, which includes `model`.
    fingerprint
        The `probe` and the `expected` results of `Savable._evaluate_probe`, or None.
    required_code
        The name of the user's `function`, the signatures of the user's `classes` and the descriptions of the user's
        `learners`, where the model has any.
    """

    model: Record
    records: list[Record]
    fingerprint: dict[str, Any] | None
    required_code: dict[str, Any]


def parse_document(document: dict[str, Any], arrays: list[np.ndarray]) -> Content:
    """Return the content of a JSON `document`. A value that is referenced twice is parsed once."""
    entries = document["objects"]
    records = [Record(entry["tag"], entry.get("is_user_class", False)) for entry in entries]

    def parse_value(node: Any) -> Any:
        if isinstance(node, list):
            return [parse_value(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(kind, payload)] = node.items()
        if kind == "array":
            return arrays[payload]
        if kind == "object":
            return records[payload]
        if kind == "function":
            return UserFunctionReference()
        if kind == "learner":
            return UserLearnerReference(payload)
        if kind not in CODECS:
            raise ValueError(f"it holds a value of the unknown kind {kind!r}. A newer copula-ppl may open it.")
        return CODECS[kind].decode(parse_value(payload))

    for record, entry in zip(records, entries, strict=True):
        record.fields = {name: parse_value(node) for name, node in entry["fields"].items()}
        record.attributes = {name: parse_value(node) for name, node in entry.get("attributes", {}).items()}
    model = parse_value(document["model"])
    return Content(model, records, parse_value(document["fingerprint"]), document["required_code"])
