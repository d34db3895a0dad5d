"""An import-linter contract type with an allowlist. The built-in types only forbid modules."""

import sys

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class AllowedImportsContract(Contract):
    """Even indirectly, `source_package` imports only `allowed_modules` and the standard library."""

    source_package = fields.StringField()
    allowed_modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        package = str(self.source_package)
        allowed_names = [package, *self.allowed_modules, *sys.stdlib_module_names]  # type: ignore[misc]
        prefixes = tuple(f"{name}." for name in allowed_names)
        violations = sorted(
            module
            for module in graph.find_upstream_modules(package, as_package=True)
            if not f"{module}.".startswith(prefixes)
        )
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for module in check.metadata["violations"]:
            output.print_error(f"{self.source_package} depends on {module}")
