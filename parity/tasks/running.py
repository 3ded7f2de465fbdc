"""The workers that run before the engine does.

A user's reference says which cells its kernel has, so it must run while the plan is made. Its
kernel is started at the same time, so that the two import their frameworks side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from parity.runners.runner import Runner

from .settings import Settings
from .spec import Spec

if TYPE_CHECKING:
    from parity.references.example import Example

    Examples = tuple[Example, ...]

_MAX_STARTED_EARLY = 2  # Each imports a framework, while the reference's worker does.


class RunningReferences:
    """The references of one plan, and the fused kernels that were started beside them."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._examples: dict[str, Examples] = {}  # by the text of the kernel's spec
        self._shared_examples: Examples = ()
        self._started_early: dict[str, Runner] = {}

    def start_early(self, kernels: Sequence[Spec]) -> None:
        """Starts the kernels' workers now, unless they are many."""
        if len(kernels) <= _MAX_STARTED_EARLY:
            self._started_early = {spec.text: spec.start(self._timeout) for spec in kernels}

    def examples_for(
        self, kernel: Spec, settings: Settings, wants_gradients: bool | None
    ) -> Examples:
        """Starts the kernel's reference, and returns the example that it has traced in each type.

        Kernels share one reference, unless they have entries of their own in the table.
        """
        from .referenced import open_examples

        if kernel.entry_options:
            examples = open_examples(kernel, settings, wants_gradients)
        else:
            if not self._shared_examples:
                self._shared_examples = open_examples(kernel, settings, wants_gradients)
            examples = self._shared_examples
        self._examples[kernel.text] = examples
        return examples

    def runner_for(self, kernel: Spec) -> Runner:
        """The runner that was started early, or else a new one. The caller closes it."""
        return self._started_early.pop(kernel.text, None) or kernel.start(self._timeout)

    def release(self, kernels: Sequence[Spec], example: Example) -> None:
        """Ends the worker of this example, unless a later type or kernel shares it."""
        examples = self._examples[kernels[0].text]
        users = [text for text, others in self._examples.items() if others is examples]
        if example is examples[-1] and any(kernel.text == users[-1] for kernel in kernels):
            example.reference.close()

    def close(self) -> None:
        """Ends all the workers. A reference's worker starts again if it is needed."""
        for examples in self._examples.values():
            examples[0].reference.close()
        while self._started_early:
            _, runner = self._started_early.popitem()
            runner.close()
