"""New values for data that has no time axis. They hold from the first new step."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.shape import Shape, Shape_i

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.inlining import copied
from pymc_confreg.compilation.walking import Walk
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.forecasting.longer import Rows, Target
from pymc_confreg.forecasting.stretching import Stretching
from pymc_confreg.forecasting.ties import axes_of


def apply_scenario(longer: Stretching, data: Mapping[Variable, Array]) -> None:
    """Change a longer model's new rows, and leave its past as it was fitted."""
    scenario = _Scenario(longer, data)
    for name, target in longer.targets.items():
        longer.targets[name] = Target(scenario(target.variable), target.rows)
    for grown in longer.needed:
        grown.definition = scenario(grown.definition)


class _Scenario(Walk[Variable]):
    """Copies what depends on the data. Where that first meets time, the fitted rows are put back."""

    def __init__(self, longer: Stretching, data: Mapping[Variable, Array]) -> None:
        super().__init__()
        self.longer = longer
        self.data = data
        self.noisy = longer.graph.noisy([formula for _, formula in longer.formulas])
        # Copies in which the scenario holds at all times.
        self.timeless: set[Variable] = set()

    def stand_in(self, variable: Variable) -> Variable | None:
        """Replace the data. What is computed from the fitted rows stays."""
        if variable in self.data:
            values, shape = self.data[variable], self.longer.values.shape(variable)
            if values.shape != shape:
                raise ConfregError(
                    f"{variable.name!r} does not run along time here, so data[{variable.name!r}] "
                    f"needs shape {shape}."
                )
            new = pt.constant(values.astype(variable.dtype))
            self.timeless.add(new)
            return new
        node = variable.owner
        if node and isinstance(node.op, Shape | Shape_i) and node.inputs[0] in self.data:
            return variable
        is_past = variable in self.longer.growth.variables
        return variable if is_past or variable in self.longer.graph.leaves else None

    def leaf(self, variable: Variable) -> Variable:
        """Keep an input."""
        return variable

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Copy a node whose inputs have changed."""
        if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
            return node.outputs
        is_timeless = not self.timeless.isdisjoint(inputs) and self.noisy.isdisjoint(node.outputs)
        is_growing = any(map(self.longer.growing_axes, node.outputs))
        if is_timeless and is_growing and isinstance(node.op, Scan):
            outputs = self._switching_scan(node, inputs)
        else:
            outputs = copied(node, inputs).outputs
            if is_timeless:
                pairs = zip(outputs, node.outputs, strict=True)
                outputs = [self._spliced(new, old) for new, old in pairs]
        for new, old in zip(outputs, node.outputs, strict=True):
            if self.longer.twins.get(old, old) is not old:
                self.longer.twins[new] = self.longer.twins[old]
        return outputs

    def _spliced(self, new: Variable, old: Variable) -> Variable:
        """Take the fitted rows from ``old``, which is without the scenario."""
        axes = self.longer.growing_axes(old)
        if not axes:
            self.timeless.add(new)
            return new
        fitted = self.longer.twins[old]
        if len(axes) > 1 or not self.longer.ties.integrated.isdisjoint(axes_of(fitted)):
            names = listing([variable.name for variable in self.data])
            raise ConfregError(
                f"A new value of {names} cannot take effect part of the way through "
                f"{old.owner.op}. Give that data a time axis, or pass it with all the rows and "
                "without steps=."
            )
        ((axis, old_rows, _),) = axes
        later = new[(slice(None),) * axis + (slice(len(old_rows), None),)]
        return pt.concatenate([fitted, later], axis)

    def _switching_scan(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Turn the changed values that a scan holds into sequences, old at first and then new."""
        op, values = node.op, self.longer.values
        rows: Rows = next(axes[0] for axes in map(self.longer.growing_axes, node.outputs) if axes)
        n_old = int(values(node.inputs[0])) - len(rows.new)
        which = (np.arange(n_old + len(rows.new)) >= n_old).astype(int)
        first_held = len(inputs) - op.info.n_non_seqs
        changed = [i for i in range(first_held, len(inputs)) if inputs[i] in self.timeless]
        sequences = [pt.stack([node.inputs[i], inputs[i]])[which] for i in changed]
        moved = [op.inner_inputs[i - len(inputs)] for i in changed]
        info = dataclasses.replace(
            op.info,
            n_seqs=op.info.n_seqs + len(moved),
            n_non_seqs=op.info.n_non_seqs - len(moved),
        )
        inner = [*moved, *(one for one in op.inner_inputs if one not in moved)]
        kept = [source for i, source in enumerate(inputs) if i and i not in changed]
        scan = Scan(inner, op.inner_outputs, info)
        return copied(node, [inputs[0], *sequences, *kept], scan).outputs
