import re

import numpy as np
import pytest
import shapely

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import point_at
from odyssey_jax.sources.gps import match_trace
from odyssey_jax.sources.osm import Node, Roads, Way, write_osm

pytest.importorskip("leuvenmapmatching")
pytest.importorskip("osmium")

METRES_PER_DEGREE = 111_000  # at the equator, near enough
CORNERS = np.array([[20, 0], [400, 0], [400, 400], [580, 400]])
STREETS = ("Street 0", "Avenue 2", "Street 2")
GRAPHHOPPER_STREETS = ("Милана Видака", "Бранка Радичевића", "Здравка Челара")


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return write_town(tmp_path_factory.mktemp("town") / "town.osm")


def write_town(path):
    """Four streets and four avenues, 200 m apart."""
    grid = np.arange(1, 17).reshape(4, 4)
    nodes = {
        int(id_): Node(200 * x / METRES_PER_DEGREE, 200 * y / METRES_PER_DEGREE, {})
        for (y, x), id_ in np.ndenumerate(grid)
    }
    lines = {f"Street {k}": grid[k] for k in range(4)} | {f"Avenue {k}": grid[:, k] for k in range(4)}
    ways = tuple(
        Way(id_, tuple(line.tolist()), {"highway": "residential", "name": name})
        for id_, (name, line) in enumerate(lines.items(), 1)
    )
    write_osm(Roads(nodes, ways), path)
    return path


def write_gpx(path, lonlat, *, kind="trkpt"):
    points = "".join(f'<{kind} lat="{lat}" lon="{lon}"/>' for lon, lat in lonlat)
    path.write_text(
        f'<gpx xmlns="http://www.topografix.com/GPX/1/1"><trk><trkseg>{points}</trkseg></trk></gpx>'
    )
    return path


def drive(seed=0):
    fixes = point_at(CORNERS, np.arange(0.0, 961, 40))
    return fixes + np.random.default_rng(seed).normal(0, 4, fixes.shape)


def matched(tmp_path, town, xy, **options):
    return match_trace(write_gpx(tmp_path / "drive.gpx", xy / METRES_PER_DEGREE, **options), town)


@pytest.mark.parametrize(("seed", "kind"), [(0, "trkpt"), (1, "trkpt"), (2, "rtept")])
def test_a_noisy_trace_gives_the_roads_that_were_driven(tmp_path, town, seed, kind):
    match = matched(tmp_path, town, drive(seed), kind=kind)
    assert (match.status, match.coverage, match.streets, match.skipped) == ("full", 1, STREETS, ())
    route = shapely.LineString(match.lonlat * METRES_PER_DEGREE)
    assert shapely.hausdorff_distance(route, shapely.LineString(CORNERS)) < 12


def test_an_outlier_is_stepped_over_and_reported(tmp_path, town):
    xy = drive()
    xy[7] = [300, 90]
    match = matched(tmp_path, town, xy)
    assert (match.status, match.coverage, match.streets, match.skipped) == ("outliers", 1, STREETS, (7,))


def test_a_trace_that_leaves_the_extract_is_partial(tmp_path, town):
    xy = np.column_stack([np.arange(10.0, 1200, 40), np.zeros(30)])
    match = matched(tmp_path, town, xy)
    assert (match.status, match.streets) == ("partial", ("Street 0",))
    assert match.coverage == pytest.approx(0.5, abs=0.05)


def test_a_trace_of_another_place_fails(tmp_path, town):
    match = matched(tmp_path, town, drive() + 5000)
    assert (match.status, match.coverage, len(match.lonlat)) == ("failed", 0, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('<gpx><trk><trkpt lat="1"', "damaged"),
        ('<gpx><trkpt lat="1,5" lon="2"/></gpx>', "'1,5'"),
        ('<gpx><wpt lat="1" lon="2"/></gpx>', "no track points"),
        ('<gpx><trkpt lat="1" lon="2"/><trkpt lat="103" lon="2"/></gpx>', "point 1 has no valid"),
        ('<gpx><trkpt lat="1" lon="2"/><trkpt lat="1" lon="2"/></gpx>', "has 1 fixes"),
    ],
)
def test_a_useless_trace_is_named_with_its_cause(tmp_path, town, content, cause):
    (tmp_path / "drive.gpx").write_text(content)
    with pytest.raises(InputError, match=f"drive.gpx.*{cause}"):
        match_trace(tmp_path / "drive.gpx", town)


def test_the_graphhopper_trace(data_dir, tmp_path):
    gpx, osm = (data_dir / "gps/graphhopper" / f"issue-70.{suffix}" for suffix in ("gpx", "osm.gz"))
    match = match_trace(gpx, osm)
    assert (match.status, match.streets) == ("full", GRAPHHOPPER_STREETS)

    points = re.findall(r"<trkpt[^>]*>", gpx.read_text())
    lonlat = np.array([[float(re.search(f'{key}="(.*?)"', p)[1]) for key in ("lon", "lat")] for p in points])
    for index in range(1, len(lonlat) - 1, 3):
        moved = lonlat.copy()
        moved[index, 1] += 45 / METRES_PER_DEGREE
        match = match_trace(write_gpx(tmp_path / "outlier.gpx", moved), osm)
        assert match.streets == GRAPHHOPPER_STREETS or match.status == "partial"
