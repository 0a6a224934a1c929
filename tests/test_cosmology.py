"""The closed-form halo functions, against colossus."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from colossus.cosmology import cosmology as colossus_cosmology
from colossus.halo.mass_adv import changeMassDefinitionCModel
from colossus.halo.mass_defs import changeMassDefinition
from colossus.halo.mass_so import M_to_R
from colossus.lss.bias import haloBias
from colossus.lss.mass_function import massFunction

from halo_rf import cosmology

LOG_MHALO = np.array([11.0, 12.5, 14.0])
H = cosmology.COSMOLOGY["H0"] / 100
MASS_H = 10**LOG_MHALO * H  # Msun/h
DEFINITIONS = ["200c", "500c", "vir"]


@pytest.fixture(scope="module")
def reference_cosmology():
    return colossus_cosmology.Cosmology(name="test", persistence="", **cosmology.COSMOLOGY)


@pytest.fixture(autouse=True)
def _set_reference_cosmology(reference_cosmology, monkeypatch):
    monkeypatch.setattr(colossus_cosmology, "current_cosmo", reference_cosmology)


@pytest.mark.parametrize("redshift", [0, 0.8])
def test_mass_functions_match_colossus(redshift):
    dn_dlnm = massFunction(MASS_H, redshift, mdef="200m", model="tinker08", q_out="dndlnM")
    expected = dn_dlnm * np.log(10) * H**3
    assert cosmology.compute_mass_function(LOG_MHALO, redshift) == pytest.approx(expected, rel=1e-9)
    table = cosmology.tabulate_mass_function(redshift)
    actual = np.interp(LOG_MHALO, cosmology.LOG_MHALO_GRID, table)
    assert actual == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_mass_function_conserves_halo_count_across_definitions(definition):
    log_m200m = np.linspace(11, 15, 400)
    log_mhalo = cosmology.convert_mass(log_m200m, 0.3, "200m", definition)
    actual = np.trapezoid(cosmology.compute_mass_function(log_mhalo, 0.3, definition), log_mhalo)
    expected = np.trapezoid(cosmology.compute_mass_function(log_m200m, 0.3), log_m200m)
    assert actual == pytest.approx(expected, rel=0.01)


def test_mass_function_ignores_and_restores_user_cosmology_in_threads():
    expected = cosmology.compute_mass_function(LOG_MHALO, 0.5)
    user_cosmology = colossus_cosmology.setCosmology("WMAP9", persistence="")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(cosmology.compute_mass_function, [LOG_MHALO] * 40, [0.5] * 40))
    assert (np.array(results) == expected).all()
    assert colossus_cosmology.getCurrent() is user_cosmology


@pytest.mark.parametrize("redshift", [0, 0.8])
def test_halo_bias_matches_colossus(redshift):
    expected = haloBias(MASS_H, redshift, mdef="200m", model="tinker10")
    assert cosmology.compute_halo_bias(LOG_MHALO, redshift) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("definition", ["200m", *DEFINITIONS])
@pytest.mark.parametrize("redshift", [0, 0.8])
def test_radius_matches_colossus(definition, redshift):
    expected = M_to_R(MASS_H, redshift, definition) / H / 1000 * (1 + redshift)
    actual = cosmology.compute_radius_mpc(LOG_MHALO, redshift, definition)
    assert actual == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize("definition", DEFINITIONS)
@pytest.mark.parametrize("redshift", [0, 0.8])
def test_nfw_mass_offset_matches_colossus(definition, redshift):
    concentration = np.array([15.0, 9.0, 4.0])
    mass = changeMassDefinition(MASS_H, concentration, redshift, "200m", definition)[0]
    actual = cosmology.compute_nfw_mass_offset(np.log10(concentration), redshift, definition)
    assert actual == pytest.approx(np.log10(mass / MASS_H), abs=0.001)


@pytest.mark.parametrize("definition", DEFINITIONS)
@pytest.mark.parametrize("redshift", [0, 0.8])
def test_convert_mass_matches_colossus_and_round_trips(definition, redshift):
    log_m200m = np.array([11.0, 12.5, 14.5])
    actual = cosmology.convert_mass(log_m200m, redshift, "200m", definition)
    expected = changeMassDefinitionCModel(10**log_m200m * H, redshift, "200m", definition)[0]
    assert actual == pytest.approx(np.log10(expected / H), abs=0.03)
    round_trip = cosmology.convert_mass(actual, redshift, definition, "200m")
    assert round_trip == pytest.approx(log_m200m, abs=0.005)
