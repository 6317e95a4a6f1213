from tests.support.commands import rollq  # noqa: F401
