"""Hosts a user's PyTorch reference and example, and answers the side that grades."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from parity.backend import Array, Backend, Launch, Provenance
from parity.references.encoding import decoded, encoded

from .. import host
from ..python.file import KEEPS_CLASSES, loaded


class ReferenceHost(Backend):
    """`options` has those of a Python file for `reference` and `inputs`, unless these are given."""

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        return host.launch_python({})

    def __init__(
        self,
        options: Mapping[str, Any],
        reference: Any = None,
        example: Any = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        self._torch = host.imported("torch", host.TORCH)
        from .autocast import as_if_with_a_gpu
        from .example import seeded
        from .oracle import Oracle

        self.provenance = Provenance("torch", str(self._torch.__version__))
        with seeded(), as_if_with_a_gpu():  # `autocast` may decorate the reference.
            if reference is None:
                reference = loaded({**options["reference"], KEEPS_CLASSES: ""})
            example = loaded(options["inputs"]) if "inputs" in options else example
        self._oracle = Oracle(reference, example, keywords or {})

    def answer(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> tuple[Any, list[Array]]:
        """On one thread, so that the order of a sum is the same on every machine.

        The caller's inference mode and warning filters must not decide which calls are taken.
        """
        threads = self._torch.get_num_threads()
        if threads != 1:
            self._torch.set_num_threads(1)
        try:
            with self._torch.inference_mode(False), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return encoded(self._oracle.answer(decoded(header, arrays)))
        finally:
            if threads != 1:
                self._torch.set_num_threads(threads)
