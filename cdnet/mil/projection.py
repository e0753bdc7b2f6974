"""Projects slides onto a plane for the report, so that slides with similar features lie close together."""

import numpy as np

_MIN_FOR_TSNE = 100
_COMPONENTS = 50


def project(means: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns a point, (B, 2), for each slide's mean features, (B, F), and the name of the method."""
    centred = means - means.mean(0)
    scaled = centred / np.maximum(centred.std(0), 1e-6 * np.abs(means).max() or 1)
    left, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    # The extra column of zeros provides a second axis when there is only one feature.
    components = np.pad((left * singular_values)[:, :_COMPONENTS], ((0, 0), (0, 1)))
    if len(np.unique(components.round(6), axis=0)) < _MIN_FOR_TSNE:
        return components[:, :2], "the first two principal components"
    from sklearn.manifold import TSNE

    return TSNE(max_iter=400, random_state=0).fit_transform(components), "t-SNE"
