"""Davis's (2014) literal eigenvector rule as a user's estimator, beside the published shares.

It rejects a replicate if a computed eigenvalue has any imaginary part, or if the eigenvectors are
nearly dependent. For P2, which has a double zero eigenvalue, rounding decides both, so its shares
change with the processor and with the order of the states. The built-in "davis" does not.
"""

import jax.numpy as jnp

import jaxmarkov as jm
from jaxmarkov.core.counts import row_proportions
from jaxmarkov.core.status import Status
from jaxmarkov.study import papers


def literal(counts, k):
    values, vectors = jnp.linalg.eig(row_proportions(counts, 1 / len(counts)))
    roots = jnp.sign(values.real) * jnp.abs(values.real) ** (1 / k)
    dependent = jnp.abs(jnp.linalg.det(vectors)) < 1e-8
    status = jnp.select([(values.imag != 0).any(), dependent], [Status.COMPLEX, Status.DEFECTIVE], Status.OK)
    return {"estimate": ((vectors * roots) @ jnp.linalg.inv(vectors)).real, "status": status}


if __name__ == "__main__":
    result = jm.study(**papers.settings("davis") | {"estimators": [literal, "davis"]}, replicates=5000)
    shares = result.summary.pivot(
        index=["truth", "subjects", "interval"], columns="estimator", values="failed"
    )
    shares["published"] = papers.DAVIS_PUBLISHED["failed"].to_numpy()
    print("Unestimable replicates, in percent")
    print((100 * shares[["published", "literal", "davis"]]).round(1))
