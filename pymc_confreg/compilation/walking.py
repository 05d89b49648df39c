"""Working through a PyTensor graph from its inputs to its outputs, each variable once."""

from collections.abc import Mapping, Sequence

from pytensor.graph.basic import Apply, Variable


class Walk[T]:
    """Gives each variable a ``T``. Subclasses say how for inputs and for nodes."""

    def __init__(self, given: Mapping[Variable, T] | None = None) -> None:
        self.known: dict[Variable, T] = dict(given or {})
        self.nodes: dict[Apply, Sequence[T]] = {}

    def stand_in(self, variable: Variable) -> T | None:
        """Return what stands for a variable in place of its definition, if anything does."""
        return None

    def leaf(self, variable: Variable) -> T:
        """Handle a variable that no node makes."""
        raise NotImplementedError

    def node(self, node: Apply, inputs: list[T]) -> Sequence[T]:
        """Handle a node, and return its outputs."""
        raise NotImplementedError

    def read(self, variable: Variable) -> T:
        """Handle a leaf for which nothing stands in."""
        return self.leaf(variable)

    def outputs(self, node: Apply, inputs: list[T]) -> Sequence[T]:
        """Handle a node whose inputs are all known."""
        return self.node(node, inputs)

    def __call__(self, variable: Variable) -> T:
        """Return the result for a variable."""
        return self.resolve(variable)

    def resolve(self, variable: Variable) -> T:
        """Handle a variable and all that it needs."""
        # A stack, not recursion: models unrolled in a Python loop are thousands of nodes deep.
        pending = [variable]
        opened = set()
        while pending:
            current = pending[-1]
            if current in self.known:
                pending.pop()
            elif current in opened:
                self.known[current] = self.definition(current)
            elif (stand_in := self.stand_in(current)) is not None:
                self.known[current] = stand_in
            elif current.owner is None:
                self.known[current] = self.read(current)
            else:
                opened.add(current)
                pending.extend(current.owner.inputs)
        return self.known[variable]

    def definition(self, variable: Variable) -> T:
        """Return what a variable is defined as, even if something stands in for it."""
        node = variable.owner
        if node not in self.nodes:
            inputs = [self.resolve(source) for source in node.inputs]
            self.nodes[node] = self.outputs(node, inputs)
        return self.nodes[node][variable.index]
