"""`save` and `load`."""

import os
from abc import abstractmethod
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from copula_ppl._runtime.fork import check_not_forked
from copula_ppl._runtime.validation import check_flag
from copula_ppl.storage._file import read_file, write_file
from copula_ppl.storage._objects import Decoder, Encoder
from copula_ppl.storage._redaction import Redactor
from copula_ppl.storage._user_code import UserCode
from copula_ppl.storage._versions import read_content

PROBE_ROW_COUNT = 32
FINGERPRINT_TOLERANCE = 1e-3
"""The absolute and relative tolerance of a fingerprint. An ill-conditioned kernel matrix amplifies the rounding
differences between processors to about 1e-5."""


class Savable:
    """Gives a fitted estimator `save`. A subclass defines the fingerprint that `load` verifies."""

    def save(self, path: str | os.PathLike[str], include_training_data: bool = True) -> None:
        """Write the fitted model to one netCDF file that `cp.load` reads.

        An existing file is replaced only once the new one is complete. Your function or learners are not stored.

        Parameters
        ----------
        path
            The file.
        include_training_data
            With False, the file holds no training row. The loaded model predicts, and a method that needs the rows
            raises a `ValueError`. So does `save`, if the model cannot predict without them.
        """
        target_path = _parse_path(path)
        check_flag("include_training_data", include_training_data)
        check_is_fitted(self)
        model = self if include_training_data else self._remove_training_rows()
        encoder = Encoder()
        document = {"model": encoder.encode(model, type(self).__name__)}
        probe = model._create_probe()
        fingerprint = {"probe": probe, "expected": model._evaluate_probe(probe)}
        document["fingerprint"] = encoder.encode(fingerprint, "fingerprint")
        document |= {"required_code": encoder.required_code, "objects": encoder.objects}
        write_file(target_path, document, encoder.arrays, {"model": type(self).__name__, "written_by": _get_release()})

    def _remove_training_rows(self) -> Self:
        """Return a copy that holds no training row, or raise a ValueError that names the part which needs them."""
        return Redactor().redact(self)

    @abstractmethod
    def _create_probe(self) -> dict[str, Any]:
        """Return a few synthetic rows to predict at, as arrays by name."""

    @abstractmethod
    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return deterministic predictions at `probe`, each under a description that errors can quote.

        Descriptions belong to the file format: `load` compares those that the file has.
        """


def load(path: str | os.PathLike[str], marginals: Any = None, learners: Any = None) -> Any:
    """Read a model that `save` wrote, in this release or an earlier one. No code in the file is run.

    Parameters
    ----------
    path
        The file.
    marginals
        Only for a model that has code of yours, which the file lacks: your NumPyro function; or your subclass of a
        family or a prior, marginals that hold it, or a list of these. They supply code, and the file all settings.
    learners
        Only for a `cp.Stack` with scikit-learn regressors: its `learners` argument, with the same order and settings.
        They may be unfitted. Their clones are refitted on the stored rows and folds, which takes as long as in `fit`.

    Raises
    ------
    FileNotFoundError
        If there is no such file.
    ValueError
        If the file is damaged, foreign or from a newer release, if `marginals` or `learners` is not what was
        fitted, or if the loaded model does not reproduce the predictions that `save` recorded.
    """
    check_not_forked()
    source_path = _parse_path(path)
    user_code = UserCode.from_arguments(marginals, learners)
    version, document, arrays = read_file(source_path)
    try:
        content = read_content(version, document, arrays)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"Cannot load {str(source_path)!r}: {error}") from error
    user_code.check_complete(content.required_code, source_path)
    try:
        model, fingerprint = Decoder(user_code).decode((content.model, content.fingerprint))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"Cannot load {str(source_path)!r}: {error}") from error
    if not isinstance(model, Savable):
        raise ValueError(f"Cannot load {str(source_path)!r}: it holds a {type(model).__name__}, which is not a model.")
    if fingerprint is not None:
        _check_fingerprint(model, fingerprint, source_path, content.required_code)
    return model


def _check_fingerprint(
    model: Savable, fingerprint: dict[str, Any], source: Path, required_code: dict[str, Any]
) -> None:
    if "learners" in required_code:
        problem = f"The refitted learners do not predict as those in {str(source)!r} did"
        remedy = f"Pass learners=[{', '.join(required_code['learners'])}], with the library versions that were fitted."
    elif required_code:
        problem = f"marginals is not the code that the model in {str(source)!r} was fitted with"
        remedy = "Its sites, and any variable that it reads, must be as they were."
    else:
        problem = f"The model in {str(source)!r} does not predict as it did when it was saved"
        remedy = "Load it with the release that saved it, and report this as a bug."
    try:
        actual_results = model._evaluate_probe(fingerprint["probe"])
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(f"{problem}. On the probe rows it failed with: {error!r}") from error
    tolerance = FINGERPRINT_TOLERANCE
    for description, expected in fingerprint["expected"].items():
        if not np.allclose(actual_results[description], expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise ValueError(f"{problem}: the {description} differs. {remedy}")


def _parse_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"path must be the name of a file, got {path!r:.80}.")
    return Path(path).expanduser()


def _get_release() -> str:
    try:
        return f"copula-ppl {metadata.version('copula-ppl')}"
    except metadata.PackageNotFoundError:
        return "copula-ppl"
