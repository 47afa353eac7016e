"""The outputs of one conversion: each is locked, free to be written, and none of the run's inputs."""

import os
from contextlib import ExitStack
from pathlib import Path

from packweight.checkpoints.paths import same_file
from packweight.checkpoints.publishing import Output
from packweight.errors import PackweightError


class Claims:
    """The outputs are published when `stack` closes. An output folder may hold `work` already."""

    def __init__(self, stack: ExitStack, outputs: list[Output], work: Path, force: bool) -> None:
        self.outputs, self.further, self._inputs = outputs, list[Output](), list[Path]()
        self._stack, self._work, self._force = stack, work, force

    def take(self) -> None:
        if len(self.outputs) > 1 and same_file(path := self.outputs[0].path, self.outputs[1].path):
            raise PackweightError(f"the model and its importance matrix cannot both be {path}; give two names")
        for output in self.outputs:
            self._take(output)

    def spare(self, inputs: list[Path]) -> None:
        self._inputs = inputs
        for output in self.outputs:
            self._spare_inputs(output)

    def take_further(self, output: Output) -> Output:
        """For the vision tower's file, which only the model can ask for."""
        if any(same_file(each.path, output.path) for each in self.outputs):
            raise PackweightError(f"{output.path} is where the vision tower goes; give the other file another name")
        self._take(output)
        self._spare_inputs(output)
        self.further.append(output)
        return output

    def _take(self, output: Output) -> None:
        """Whether an output exists is asked under its lock, so that of two runs only one finds the place free."""
        self._stack.enter_context(output)
        if output.target.is_dir():
            others = [each for each in output.target.iterdir() if not each.name.startswith("packweight-")]
            is_taken = any(not same_file(each, self._work) for each in others)
        else:
            is_taken = os.path.lexists(output.path)
        if is_taken and not self._force:
            raise PackweightError(f"{output.path} already exists; give another name, or --force to replace it")

    def _spare_inputs(self, output: Output) -> None:
        if replaced := output.replaced_inputs(self._inputs):
            raise PackweightError(f"writing {output.path} would replace {replaced[0]}, an input; give another name")
