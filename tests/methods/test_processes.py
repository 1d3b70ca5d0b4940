"""A method's process decides its traits, samplers and distillers only where it is a built-in one."""

import pytest

from duo_scale import ext
from duo_scale.diffusion.processes import TRAITS
from duo_scale.methods.dcd import Dcd
from duo_scale.methods.sdtt import Sdtt
from duo_scale.methods.suitability import distiller_mismatch, sampler_mismatch
from duo_scale.recipes.components import kinds_of
from duo_scale.registry.traits import MethodTraits
from duo_scale.sampling.psi import Psi, Remdm
from tests.workbench import EVERY_METHOD


class SaysNothing(ext.Sampler):
    def sample(self, model, batch):
        yield batch.masked()


def traits(method):
    return {name for name in TRAITS if getattr(method, name)}


@pytest.mark.parametrize("parent", [ext.UniformDiffusion, ext.MaskedDiffusion, ext.Autoregressive])
def test_a_new_process_inherits_no_sampler_and_no_distiller(parent):
    class New(parent):
        title = "New"
        process = "new"

    assert New.sampler is None and New.distiller is None
    assert all(sampler_mismatch(sampler, New) for sampler in (*kinds_of(ext.Sampler), SaysNothing))
    assert not any(distiller.suits(New) for distiller in kinds_of(ext.Distiller))
    assert traits(New) == traits(parent) - {"keeps_unmasked_tokens"}


def test_a_new_process_gets_what_it_asks_for_and_passes_it_on():
    class New(ext.MaskedDiffusion):
        process = "new"
        sampler = SaysNothing
        samplers = ("remdm",)
        distillers = ("sdtt",)

    class Child(New):
        pass

    assert not sampler_mismatch(SaysNothing, Child) and not sampler_mismatch(Remdm, Child)
    assert sampler_mismatch(Psi, Child)
    assert Sdtt.suits(Child) and not Dcd.suits(Child)


def test_a_built_in_word_implies_its_traits_whatever_the_class_extends():
    class Masked(ext.UniformDiffusion):
        title = "Masked"
        process = "absorbing"

    class Uniform(ext.MaskedDiffusion):
        process = "uniform"

    assert traits(Masked) == {"has_mask_token", "keeps_unmasked_tokens"} and traits(Uniform) == set()
    assert not sampler_mismatch(SaysNothing, Uniform) and sampler_mismatch(SaysNothing, Masked)


def test_a_refusal_gives_its_reason():
    reason = "it needs logits, and SEDD Uniform's network gives scores"
    assert sampler_mismatch(Psi, EVERY_METHOD["sedd-uniform"]) == reason
    assert distiller_mismatch(Dcd, EVERY_METHOD["sedd-uniform"]) == reason


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        ("autoregressive", {"is_causal"}),
        ("absorbing", {"has_mask_token", "keeps_unmasked_tokens"}),
        ("uniform", set()),
        ("gaussian", {"has_continuous_latents"}),
    ],
)
def test_an_older_record_gets_the_traits_of_its_word(process, expected):
    assert traits(MethodTraits(title="Old", process=process, distiller=None)) == expected
