"""A survey's sky footprint, estimated from its galaxies.

The footprint is an alpha shape: the spherical Delaunay triangulation of the galaxies, without the
triangles that span a gap. It depends only on angular separations, so the poles and RA = 0 need no
special case. Holes smaller than the mean area of a few dozen galaxies are not detected.
"""

from dataclasses import dataclass

import numpy as np

from halo_rf.threads import map_in_threads, split_rows
from halo_rf.types import Floats, Ints

MIN_GALAXIES = 100
_MAX_GALAXIES = 20_000  # a larger survey is subsampled
# An empty circumcircle is a gap if a nearby circle of its radius contains this many galaxies.
_GAP_NEIGHBORS = 40


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Connected patches of sky, and their boundary as short segments. Angles are in radians."""

    patch_areas: Floats  # steradians
    points: Floats  # (n, 3), directions of galaxies that sample the patches
    patch_index: Ints  # (n,)
    segment_centers: Floats  # (segments, 3)
    inward_normals: Floats  # (segments, 3)
    segment_length: float
    margin: float  # mean angle from the outermost galaxies to the true boundary

    def find_patches(self, direction: Floats) -> Ints:
        """Return the index of the nearest patch for each of the (n, 3) unit vectors."""
        # About 2,000 points suffice to distinguish the patches, and are faster to search.
        stride = max(1, len(self.points) // 2000)
        nearest_index = _query_nearest(self.points[::stride], direction, eps=0.5)[1]
        return np.asarray(self.patch_index[::stride][nearest_index])

    def compute_edge_angles(self, direction: Floats, max_angle: Floats) -> Floats:
        """Return each galaxy's angle to the boundary, or inf where that exceeds `max_angle`."""
        angle = np.full(len(direction), np.inf)
        if not len(self.segment_centers):
            return angle
        segment = np.empty(len(direction), dtype=np.int64)
        # A KDTree query takes one upper bound, so group the galaxies by powers of two.
        exponents = np.ceil(np.log2(max_angle + 2 * self.segment_length)).astype(np.int64)
        for exponent in range(exponents.min(), exponents.max() + 1):
            indices = np.flatnonzero(exponents == exponent)
            angle[indices], segment[indices] = _query_nearest(
                self.segment_centers, direction[indices], distance_upper_bound=2.0**exponent
            )
        edge_indices = np.flatnonzero(np.isfinite(angle))
        segment = segment[edge_indices]
        depth = np.einsum("ij,ij->i", direction[edge_indices], self.inward_normals[segment])
        tangential_angle = np.sqrt(np.maximum(angle[edge_indices] ** 2 - depth**2, 0))
        endpoint_angle = np.maximum(tangential_angle - self.segment_length / 2, 0)
        depth = np.copysign(np.hypot(depth, endpoint_angle), depth)
        # The boundary may come from a subsample, so shift each segment to its outermost galaxy.
        min_depth = np.zeros(len(self.segment_centers))
        np.minimum.at(min_depth, segment, np.maximum(depth, -2 * self.segment_length))
        angle[edge_indices] = np.maximum(depth - min_depth[segment], 0) + self.margin
        return np.where(angle <= max_angle, angle, np.inf)


def estimate_footprint(direction: Floats) -> Footprint | None:
    """Return the footprint of (n, 3) unit vectors; None if they are too few or collinear."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import ConvexHull, KDTree, QhullError

    points = direction[:: -(-len(direction) // _MAX_GALAXIES)]
    if len(points) < MIN_GALAXIES:
        return None
    try:
        hull = ConvexHull(points)  # on a sphere, its faces are the Delaunay triangles
    except QhullError:
        return None
    gap_radius = KDTree(points).query(points, k=[_GAP_NEIGHBORS])[0][:, 0]
    # Clipped, so that a void next to a cluster is not a gap, and outliers add no area.
    gap_radius = np.clip(
        gap_radius, np.quantile(gap_radius, 0.75), 2 * np.quantile(gap_radius, 0.9)
    )
    circumradius = np.arccos(np.clip(-hull.equations[:, 3], -1, 1))
    is_interior = circumradius < np.median(gap_radius[hull.simplices], axis=1)
    triangles = hull.simplices[is_interior]
    if not len(triangles):
        return None

    edges = (triangles.ravel(), np.roll(triangles, 1, axis=1).ravel())
    graph = coo_array((np.ones(triangles.size), edges), shape=(len(points), len(points)))
    vertices = np.unique(triangles)
    component = connected_components(graph)[1]
    patch_index = np.zeros(len(points), dtype=np.int64)
    patch_index[vertices] = np.unique(component[vertices], return_inverse=True)[1]

    face, opposite_vertex = np.nonzero(~is_interior[hull.neighbors[is_interior]])
    start, end, apex = (triangles[face, (opposite_vertex + shift) % 3] for shift in (1, 2, 0))
    # The boundary vertices lie just inside the true boundary. The fraction of the area outside them
    # equals their fraction of the galaxies (Efron 1965).
    vertex_counts = np.bincount(patch_index[vertices])
    boundary_counts = np.bincount(patch_index[start], minlength=len(vertex_counts))
    triangle_areas = _compute_triangle_areas(points[triangles])
    areas = np.bincount(patch_index[triangles[:, 0]], triangle_areas).astype(float)
    areas *= vertex_counts / np.maximum(vertex_counts - boundary_counts, vertex_counts / 2)

    spacing = float(np.sqrt(areas.sum() / len(vertices)))
    centers, normals = _split_edges(points[start], points[end], points[apex], spacing)
    perimeter = np.linalg.norm(points[end] - points[start], axis=1).sum()
    strip_width = areas.sum() * len(start) / len(direction) / max(perimeter, spacing)
    return Footprint(
        patch_areas=areas,
        points=points[vertices],
        patch_index=patch_index[vertices],
        segment_centers=centers,
        inward_normals=normals,
        segment_length=spacing,
        margin=strip_width / 2,  # the outer strip is narrower at a vertex than between two
    )


def _query_nearest(points: Floats, queries: Floats, **options: float) -> tuple[Floats, Ints]:
    """Return `KDTree(points).query(queries, **options)`, within the limit on workers."""
    from scipy.spatial import KDTree

    tree = KDTree(points)
    results = map_in_threads(
        lambda chunk: tree.query(queries[chunk], **options), split_rows(len(queries))
    )
    distances, indices = zip(*results, strict=True)
    return np.concatenate(distances), np.concatenate(indices)


def _compute_triangle_areas(triangles: Floats) -> Floats:
    """Return the solid angles of (n, 3 vertices, 3) `triangles` (Van Oosterom & Strackee 1983)."""
    cosines = np.sum(triangles * np.roll(triangles, 1, axis=1), axis=(1, 2))
    return np.asarray(2 * np.arctan2(np.abs(np.linalg.det(triangles)), 1 + cosines))


def _split_edges(
    start: Floats, end: Floats, apex: Floats, max_length: float
) -> tuple[Floats, Floats]:
    """Split edges into segments; return the segments' centers, and their normals towards `apex`."""
    normal = _normalize_vectors(np.cross(start, end - start))
    normal *= np.sign(np.sum(normal * apex, axis=1, keepdims=True))
    counts = np.ceil(np.linalg.norm(end - start, axis=1) / max_length).astype(np.int64)
    edge = np.repeat(np.arange(len(counts)), counts)
    fraction = (np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge] + 0.5) / counts[edge]
    return _normalize_vectors(start[edge] + fraction[:, None] * (end - start)[edge]), normal[edge]


def _normalize_vectors(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
