"""A schema within every limit on size that keeps llguidance busy far beyond the limit on time."""


def costly_schema(salt=""):
    """Each of twenty nested oneOf compares all pairs of alternatives. Only the last overlap."""
    names = [f"{salt}{i}" for i in range(15_000)]
    schema = {"oneOf": [{"enum": [name]} for name in [*names, names[-1]]]}
    for depth in range(20):
        schema = {"oneOf": [schema, {"enum": [f"depth {depth}"]}]}
    return schema
