"""`build_survey`, on unclustered galaxies with a known limit and footprint."""

import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import WMAP9, FlatLambdaCDM, Planck18
from scipy.spatial.transform import Rotation

from halo_rf.catalogs.catalog import Catalog, Origin, build_frame
from halo_rf.config import load_preset
from halo_rf.constants import LIGHT_KMS
from halo_rf.errors import InputError
from halo_rf.finder.survey import SurveySettings, build_survey, compute_directions, compute_ra_dec

Z_MIN, Z_MAX = 0.02, 0.08
FIELD = (100, 140, 0, 30)  # RA range, then Dec range
COLUMNS = ["ra", "dec", "redshift", "log_mstar"]


def compute_area(ra0, ra1, dec0, dec1):
    return (ra1 - ra0) * np.degrees(np.sin(np.radians(dec1)) - np.sin(np.radians(dec0)))


def compute_flux_limit(z):
    return 10 + 2 * np.log10(z * (1 + z) / 0.06)


def generate_galaxies(*fields, count=6000, limit=lambda z, rng: 9.0, seed=0):
    """Draw `count` galaxies above 10^8 Msun in each field, and keep those above `limit`."""
    rng = np.random.default_rng(seed)
    grid = np.linspace(8, 12, 2000)
    x = 10 ** (grid - 10.66)
    cdf = np.cumsum(np.exp(-x) * (3.96 * x**0.65 + 0.79 * x**-0.47))  # double Schechter
    blocks = []
    for ra0, ra1, dec0, dec1 in fields or [FIELD]:
        z = rng.uniform(Z_MIN**3, Z_MAX**3, count) ** (1 / 3)
        log_mstar = np.interp(rng.random(count), cdf / cdf[-1], grid).round(2)
        dec = np.degrees(np.arcsin(rng.uniform(*np.sin(np.radians([dec0, dec1])), count)))
        ra = rng.uniform(ra0, ra1, count) % 360
        blocks.append(np.column_stack([ra, dec, z.round(5), log_mstar])[log_mstar >= limit(z, rng)])
    return pd.DataFrame(np.vstack(blocks), columns=COLUMNS)


def parse_settings(**overrides):
    return SurveySettings.parse(load_preset("survey", "default", **overrides), "survey")


def build_catalog(
    galaxies, mass_limit=np.nan, area_deg2=None, magnitudes=False, extra_columns=None
):
    galaxies = galaxies.assign(mass_limit=mass_limit, log_mhalo=np.nan, is_selected=True)
    return Catalog(
        kind="survey",
        origin=Origin(name="table", magnitudes=magnitudes),
        galaxies=build_frame({name: x.to_numpy() for name, x in galaxies.items()}, extra_columns),
        area_deg2=area_deg2,
    )


def make_survey(galaxies, settings=None, **catalog_options):
    catalog = build_catalog(galaxies, **catalog_options)
    return build_survey(catalog, np.arange(len(galaxies)), parse_settings(**settings or {}))[0]


@pytest.mark.parametrize("count", [4, 40, 200, 1000, 30000])
def test_limit_of_mass_limited_survey_excludes_no_galaxy(count):
    survey = make_survey(generate_galaxies(count=count, seed=2))
    assert survey.is_above_limit.all()
    assert np.ptp(survey.mass_limit) == 0


@pytest.mark.parametrize("scatter", [0.0, 0.2])
def test_limit_tracks_flux_limit(scatter):
    galaxies = generate_galaxies(
        count=100_000, limit=lambda z, rng: compute_flux_limit(z) + rng.normal(0, scatter, len(z))
    )
    survey = make_survey(galaxies)
    error = survey.mass_limit - (compute_flux_limit(survey.redshift) + scatter)
    assert abs(error.mean()) < 0.07
    assert np.quantile(np.abs(error), 0.9) < 0.15
    # The sum of 1/Vmax recovers the density of the volume-limited sample.
    volume_limited = generate_galaxies(count=100_000, limit=lambda z, rng: 9.8)
    full_sky_volume = np.diff(Planck18.comoving_volume([Z_MIN, Z_MAX]).value)[0]
    volume = full_sky_volume * compute_area(*FIELD) / 41253
    density = np.sum(1 / survey.volume_mpc3[survey.is_above_limit & (survey.log_mstar >= 9.8)])
    assert density == pytest.approx(len(volume_limited) / volume, rel=0.12)


def test_limit_ignores_incomplete_faint_tail():
    galaxies = generate_galaxies(
        count=20_000, limit=lambda z, rng: np.where(rng.random(len(z)) < 0.03, 8, 9.2)
    )
    assert make_survey(galaxies).mass_limit == pytest.approx(9.2, abs=0.05)


def test_limit_and_volume_are_estimated_per_patch():
    deep_field = (0, 10, 0, 10)
    deep_galaxies = generate_galaxies(deep_field, count=8000)
    shallow_galaxies = generate_galaxies(FIELD, count=40_000, limit=lambda z, rng: 10.0)
    survey = make_survey(pd.concat([deep_galaxies, shallow_galaxies]))
    assert survey.mass_limit == pytest.approx(
        np.where(survey.catalog_row < len(deep_galaxies), 9, 10)
    )
    area_fraction = compute_area(*deep_field) / (compute_area(*deep_field) + compute_area(*FIELD))
    assert survey.volume_mpc3[-1] / survey.volume_mpc3[0] == pytest.approx(area_fraction, rel=0.1)


def test_declared_limit_is_used_unless_counts_contradict_it():
    galaxies = generate_galaxies(limit=lambda z, rng: 9.5)
    for limit in (9.4, 9.5, 10.2):
        assert (make_survey(galaxies, mass_limit=limit).mass_limit == limit).all()
    with pytest.raises(InputError, match=r"not complete .* estimated limit is 9\.50"):
        make_survey(galaxies, mass_limit=9.0)
    with pytest.raises(InputError, match="99% of the galaxies are fainter"):
        make_survey(galaxies, mass_limit=12.0)

    flux_limited = generate_galaxies(count=30_000, limit=lambda z, rng: compute_flux_limit(z))
    make_survey(flux_limited, mass_limit=compute_flux_limit(flux_limited["redshift"]))
    with pytest.raises(InputError, match="at low redshift and"):
        make_survey(flux_limited, mass_limit=9.2)


@pytest.mark.parametrize(
    "fields",
    [
        [FIELD],
        [(-30, 45, -1.25, 1.25)],  # a strip through RA = 0
        [(0, 360, 70, 90)],
        [(0, 360, -50, -45)],  # a ring around the south pole
        [(129, 141, -2, 3), (174, 186, -3, 2), (211.5, 223.5, -2, 3)],
        [(150, 150.3, 2, 2.3)],
        [(0, 360, -90, 90)],
        [(0, 360, 15, 90), (0, 360, -90, -15)],
    ],
)
def test_footprint_recovers_area_and_patch_count(fields):
    survey = make_survey(generate_galaxies(*fields, count=10_000))
    expected = sum(compute_area(*field) for field in fields)
    assert survey.area_deg2 == pytest.approx(expected, rel=0.04)
    assert len(survey.footprint.patch_areas) == len(fields)


def test_volume_ignores_outliers():
    galaxies = generate_galaxies()
    outliers = [[300, -60, 0.05, 10], [10, 70, 0.05, 10], [120, 10, 0.5, 11]]
    survey = make_survey(pd.concat([galaxies, pd.DataFrame(outliers, columns=COLUMNS)]))
    assert survey.volume_mpc3[0] == pytest.approx(make_survey(galaxies).volume_mpc3[0], rel=0.15)


def test_declared_area_is_used_unless_footprint_contradicts_it():
    galaxies = generate_galaxies()
    assert make_survey(galaxies, area_deg2=900.0).area_deg2 == 900
    for wrong_area in (compute_area(*FIELD) / 3283, 41253):  # in steradians, and the full sky
        with pytest.raises(InputError, match="the galaxies cover about"):
            make_survey(galaxies, area_deg2=wrong_area)


def test_small_survey_has_no_volume_and_magnitudes_require_area():
    galaxies = generate_galaxies(count=100)
    assert np.isnan(make_survey(galaxies).volume_mpc3).all()
    with pytest.raises(InputError, match=r"dataset\.area_deg2"):
        make_survey(galaxies, magnitudes=True)
    assert np.isfinite(make_survey(galaxies, area_deg2=1100.0, magnitudes=True).volume_mpc3).all()


@pytest.mark.parametrize("count", [30_000, 200_000])  # the larger footprint uses a subsample
def test_edge_distances_match_true_boundary(count):
    galaxies = generate_galaxies(count=count)
    survey = make_survey(galaxies)
    ra, dec = galaxies[["ra", "dec"]].to_numpy()[survey.catalog_row].T
    ra_angle = np.minimum(ra - 100, 140 - ra) * np.cos(np.radians(dec))
    expected_mpc = survey.distance_mpc * np.radians(np.minimum(ra_angle, np.minimum(dec, 30 - dec)))
    # The mean spacing of the galaxies limits the resolution of the boundary.
    spacing = np.radians(np.sqrt(survey.area_deg2 / len(ra))) * survey.distance_mpc
    error = ((survey.edge_mpc - expected_mpc) / spacing)[expected_mpc < 2]
    assert abs(np.median(error)) < 0.2
    assert np.quantile(np.abs(error), 0.8) < 0.5
    assert np.isinf(survey.edge_mpc[expected_mpc > 5]).mean() > 0.999
    z = survey.redshift
    expected_kms = LIGHT_KMS * np.minimum(z - Z_MIN, Z_MAX - z) / (1 + z)
    assert survey.edge_kms == pytest.approx(expected_kms, abs=60)


@pytest.mark.parametrize("seed", range(3))
def test_survey_is_invariant_to_row_order_and_rotation(seed):
    galaxies = generate_galaxies(
        FIELD, (200, 220, 0, 9), count=150_000, limit=lambda z, _: compute_flux_limit(z), seed=seed
    )
    order = np.random.default_rng(seed).permutation(len(galaxies))
    direction = compute_directions(galaxies["ra"], galaxies["dec"])
    ra, dec = compute_ra_dec(Rotation.random(rng=seed).apply(direction))
    expected = make_survey(galaxies)
    actual = make_survey(galaxies.assign(ra=ra, dec=dec).iloc[order])
    assert np.array_equal(order[actual.catalog_row], expected.catalog_row)
    assert np.array_equal(actual.mass_limit, expected.mass_limit)
    np.testing.assert_allclose(actual.volume_mpc3, expected.volume_mpc3, rtol=1e-9)
    np.testing.assert_allclose(actual.edge_mpc, expected.edge_mpc, atol=1e-6)


def test_duplicate_rows_share_one_galaxy():
    galaxies = generate_galaxies(count=1000)
    offsets = [
        [0, 0, 0, 0],
        [0, 0.5 / 3600, 40 / LIGHT_KMS, -0.05],  # a repeated measurement
        [0, 0.5 / 3600, 3000 / LIGHT_KMS, 0],  # a background galaxy
        [0, 10 / 3600, 0, 0],  # a companion
    ]
    catalog = build_catalog(pd.concat([galaxies, galaxies[:4] + np.array(offsets)]))
    survey, survey_index = build_survey(catalog, np.arange(len(galaxies) + 4), parse_settings())
    assert len(survey.catalog_row) == len(galaxies) + 2
    assert list(survey_index[-4:] == survey_index[:4]) == [True, True, False, False]


def test_implausible_measurements_are_rejected():
    galaxies = generate_galaxies(count=1000)
    has_position = galaxies.index >= 100
    ra, dec = galaxies["ra"] * has_position, galaxies["dec"] * has_position
    for columns, pattern in [
        ({"ra": ra, "dec": dec}, "identical position"),
        ({"redshift": galaxies["redshift"].round(2)}, r"few distinct values \(7\)"),
        ({"redshift": 0.02}, r"few distinct values \(1\)"),
    ]:
        with pytest.raises(InputError, match=pattern):
            make_survey(galaxies.assign(**columns))
    with pytest.raises(InputError, match="apparent magnitudes"):
        make_survey(galaxies.assign(log_mstar=galaxies["log_mstar"] - 16), magnitudes=True)
    make_survey(galaxies.round({"redshift": 3}))


def test_cosmology_settings_determine_distances():
    galaxies = generate_galaxies(count=100)
    custom_cosmology = FlatLambdaCDM(H0=75, Om0=0.25)
    for settings, cosmology in [
        ({}, Planck18),
        ({"cosmology": "WMAP9"}, WMAP9),
        ({"H0": 75, "Om0": 0.25}, custom_cosmology),
        ({"cosmology": custom_cosmology}, custom_cosmology),
    ]:
        survey = make_survey(galaxies, settings)
        expected = cosmology.comoving_distance(survey.redshift).value
        assert survey.distance_mpc == pytest.approx(expected, rel=2e-4)
    with pytest.raises(InputError, match=r"survey\.cosmology=planck\b.*Planck18"):
        parse_settings(cosmology="planck")
    for hubble in (0.7, 100):
        with pytest.raises(InputError, match="60 to 80"):
            make_survey(galaxies, {"H0": hubble})


def test_completeness_accepts_fraction_or_column():
    galaxies = generate_galaxies(count=100)
    assert (make_survey(galaxies, {"completeness": 0.8}).completeness == 0.8).all()
    column = np.linspace(0.5, 1, len(galaxies))
    survey = make_survey(galaxies, {"completeness": "c"}, extra_columns={"c": column})
    assert np.array_equal(survey.completeness, column[survey.catalog_row])
    with pytest.raises(InputError, match="ranges from 50 to 100"):
        make_survey(galaxies, {"completeness": "c"}, extra_columns={"c": 100 * column})
    with pytest.raises(InputError, match="the column c is empty"):
        make_survey(galaxies, {"completeness": "c"}, extra_columns={"c": np.nan * column})
    with pytest.raises(InputError, match="fraction"):
        parse_settings(completeness=80)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_completeness_is_replaced_by_median(value):
    galaxies = generate_galaxies(count=100)
    column = np.append(value, np.full(len(galaxies) - 1, 0.8))
    survey = make_survey(galaxies, {"completeness": "c"}, extra_columns={"c": column})
    assert (survey.completeness == 0.8).all()
