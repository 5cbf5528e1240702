"""Detections are a set. Two runtimes may list near-equal scores in either order."""

import numpy as np

_COLUMNS = 32  # of each output, enough to tell its rows apart
_MOST_ROWS = 2000


def aligned(
    reference: list[np.ndarray], candidate: list[np.ndarray], unordered: list[bool]
) -> list[np.ndarray]:
    """The candidate's outputs, with the rows of the unordered ones in the reference's order.

    Outputs of one length move together, so a box can't part from its label.
    """
    groups: dict[int, list[int]] = {}
    for index, (ours, theirs) in enumerate(zip(reference, candidate, strict=True)):
        if unordered[index] and ours.shape == theirs.shape and ours.size and ours.ndim:
            groups.setdefault(len(ours), []).append(index)
    result = list(candidate)
    for rows, members in groups.items():
        if rows <= _MOST_ROWS:
            order = _pairing([(reference[index], candidate[index]) for index in members])
            for index in members:
                result[index] = candidate[index][order]
    return result


def _pairing(outputs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    rows = len(outputs[0][0])
    distance = np.zeros((rows, rows))
    for pair in outputs:
        ours, theirs = (np.nan_to_num(side.reshape(rows, -1).astype(np.float32)) for side in pair)
        scale = np.abs(ours).max() or 1
        for column in range(0, ours.shape[1], max(1, ours.shape[1] // _COLUMNS)):
            distance += np.abs(ours[:, column, None] - theirs[None, :, column]) / scale
    order = np.empty(rows, int)
    for row in np.argsort(distance.min(axis=1), kind="stable"):  # the surest pairs first
        order[row] = distance[row].argmin()
        distance[:, order[row]] = np.inf
    return order
