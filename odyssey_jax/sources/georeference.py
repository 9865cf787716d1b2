"""Where on Earth the frames of the data sets lie."""

from collections.abc import Callable

import numpy as np

from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.sources.osm import Degrees, Projection

NUPLAN_CITIES = {  # plain UTM
    "sg-one-north": "EPSG:32648",
    "us-ma-boston": "EPSG:32619",
    "us-nv-las-vegas-strip": "EPSG:32611",
    "us-pa-pittsburgh-hazelwood": "EPSG:32617",
}
_ARGOVERSE_CITIES = {  # UTM zone, and the latitude and longitude of the point that is subtracted
    "ATX": (14, 30.27464237939507, -97.7404457407424),
    "DTW": (17, 42.29993066912924, -83.17555750783717),
    "MIA": (17, 25.77452579915163, -80.19656914449405),
    "PAO": (10, 37.416065, -122.13571963362166),
    "PIT": (17, 40.44177902989321, -80.01294377242584),
    "WDC": (18, 38.889377, -77.0355047439081),
}
_NUSCENES_MAPS = {  # latitude and longitude of the origin
    "boston-seaport": (42.336849169438615, -71.05785369873047),
    "singapore-hollandvillage": (1.2993652317780957, 103.78217697143555),
    "singapore-onenorth": (1.2882100868743724, 103.78475189208984),
    "singapore-queenstown": (1.2782562240223188, 103.76741409301758),
}
# nuScenes measures on a sphere. On the ellipsoid, Singapore's maps would be 7 m off for each km north.
_NUSCENES_EARTH_RADIUS_M = 6378137.0
FRAMES = (*NUPLAN_CITIES, *_ARGOVERSE_CITIES, *_NUSCENES_MAPS)


def projection(frame: str) -> Projection:
    """From degrees to one of `FRAMES`."""
    if frame not in FRAMES:
        raise InputError(
            f"the place of the map {frame!r} on Earth is not known; known are {', '.join(FRAMES)}"
        )
    make: Callable[..., Projection] = import_extra("pyproj", "maps").Proj
    if frame in NUPLAN_CITIES:
        return make(NUPLAN_CITIES[frame])
    if frame in _NUSCENES_MAPS:
        lat, lon = _NUSCENES_MAPS[frame]
        return make(proj="aeqd", lat_0=lat, lon_0=lon, R=_NUSCENES_EARTH_RADIUS_M)
    zone, lat, lon = _ARGOVERSE_CITIES[frame]
    utm = make(proj="utm", zone=zone, datum="WGS84")
    east, north = utm(np.array([lon]), np.array([lat]))

    def to_city(lon: Degrees, lat: Degrees) -> tuple[np.ndarray, np.ndarray]:
        x, y = utm(lon, lat)
        return x - east, y - north

    return to_city
