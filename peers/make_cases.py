"""Makes reference cases, as tests/fixtures/README.md describes them, or checks that transformers reproduces some."""

import argparse
import json
import math
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file

from peers import case_recipes
from peers.case_recipes import FAMILIES, FAMILIES_3_5, FIXTURES, NAMED_RECIPES, Recipe
from peers.program import Json, read_json
from peers.reference import Encoder, Model, Sample, greedy, load_model, train

# With the usual eps of 1e-8, AdamW would blow the rounding noise in a gradient of zero up to a whole step.
FLAGS = {"beta1": 0.9, "beta2": 0.95, "adam-eps": 1e-4, "weight-decay": 0.1, "grad-clip": 0.5}
FLAGS |= {"batch-size": 8, "steps": 4}
TIGHTEST = {"loss": 6e-6, "grad_norm": 4e-5, "update": 5e-5}
NOISE_ALLOWANCE = 10  # times transformers' own difference between float32 and float64
PACKAGES = ("torch", "transformers", "tokenizers", "torchvision", "pillow", "safetensors", "numpy")
ANSWER_TOKENS = 8

Run = tuple[list[Json], Model]  # the metrics of each step, and the trained model


def errors(initial: Model, expected: Run, actual: Run) -> dict[str, float]:
    """The worst relative error of each kind that a tolerance bounds."""
    steps = list(zip(expected[0], actual[0], strict=True))
    worst = {key: max(abs(got[key] / want[key] - 1) for want, got in steps) for key in ("loss", "grad_norm")}
    weights = zip(initial.parameters(), expected[1].parameters(), actual[1].parameters(), strict=True)
    worst["update"] = max((torch.dist(got, want) / torch.dist(start, want)).item() for start, want, got in weights)
    return worst


def tolerances(noise: dict[str, float]) -> dict[str, float]:
    return {key: max(TIGHTEST[key], float(f"{NOISE_ALLOWANCE * noise[key]:.0e}")) for key in TIGHTEST}


def token_lists(samples: list[Sample]) -> list[Json]:
    return [{"input_ids": each.inputs["input_ids"][0].tolist(), "labels": each.labels.tolist()} for each in samples]


def watch_routers(model: Model) -> list[float]:
    """The list fills with the leads, in logits, of the last chosen expert over the first one left out."""
    leads: list[float] = []

    def record(router: torch.nn.Module, _inputs: object, outputs: tuple[torch.Tensor, ...]) -> None:
        if router.top_k < router.num_experts:
            best = outputs[0].topk(router.top_k + 1).values
            leads.append((best[:, -2] - best[:, -1]).min().item())

    for name, module in model.named_modules():
        if name.removesuffix(".base_layer").endswith("mlp.gate") and hasattr(module, "top_k"):  # PEFT may wrap it
            module.register_forward_hook(record)
    return leads


def find_answer(random: Random, case: Path, encoder: Encoder) -> Json | None:
    """Tries prompts until the answer is varied, plain text and free of near ties."""
    model = load_model(case / "model")
    router_leads = watch_routers(model)
    photos = sorted(str(path.relative_to(case)) for path in case.glob("images/*"))
    ordinary_tokens = min(encoder.tokenizer.added_tokens_decoder)
    for _ in range(300):
        router_leads.clear()
        prompt, images = case_recipes.sentence(random, 8), random.sample(photos, min(1, len(photos)))
        ids, lead = greedy(model, encoder.prompt(prompt, images, case), ANSWER_TOKENS)
        text = encoder.tokenizer.decode(ids)
        plain = max(ids) < ordinary_tokens and text.isprintable() and "\ufffd" not in text
        if plain and len(set(ids)) >= ANSWER_TOKENS // 2 and min([lead, *router_leads]) > 1e-3:
            asked = {"prompt": prompt, "images": images} if images else {"prompt": prompt}
            return {**asked, "max-new-tokens": ANSWER_TOKENS, "token_ids": ids, "text": text}
    return None


def transpose_experts(path: Path) -> None:
    tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})


def write_expected(path: Path, expected: Json) -> None:
    """One line for each step and each sample."""

    def entry(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join("    " + json.dumps(item, separators=(",", ":")) for item in value) + "\n  ]"

    path.write_text("{\n" + ",\n".join(f'  "{key}": {entry(value)}' for key, value in expected.items()) + "\n}\n")


def try_case(recipe: Recipe, case: Path, seed: int) -> bool:
    """Fails where rounding alone could change a router's choice, and with it the whole run."""
    flags = {"lr": recipe.learning_rate(), **FLAGS}
    random = Random(seed)
    torch.manual_seed(seed)
    model = case_recipes.new_model(recipe)
    case_recipes.enlarge_weights(model)
    case_recipes.save_model(model, recipe, case / "model", most_image_tokens=20)
    case_recipes.write_data(random, recipe, case, flags)

    encoder = Encoder(case / "model")
    samples = encoder.read(case / "data.jsonl")
    single, double = load_model(case / "model"), load_model(case / "model", torch.float64)
    router_leads = watch_routers(single)
    steps = train(single, samples, flags)
    if min(router_leads, default=math.inf) < 5e-5 or not (answer := find_answer(random, case, encoder)):
        return False
    noise = errors(load_model(case / "model"), (steps, single), (train(double, samples, flags), double))
    print(f"{case.name}: float32 against float64: {', '.join(f'{key} {error:.1e}' for key, error in noise.items())}")

    with tempfile.TemporaryDirectory() as scratch:
        single.save_pretrained(scratch)
        shutil.copyfile(Path(scratch) / "model.safetensors", case / "expected.safetensors")
    if recipe.published_experts and recipe.family not in FAMILIES_3_5:
        transpose_experts(case / "model/model.safetensors")
        transpose_experts(case / "expected.safetensors")
    expected = {"flags": flags, "steps": steps, "samples": token_lists(samples), "generate": answer}
    made_with = {name: version(name) for name in PACKAGES}
    write_expected(case / "expected.json", {**expected, "tolerance": tolerances(noise), "made_with": made_with})
    return True


def make_case(recipe: Recipe, case: Path) -> None:
    for seed in range(50):
        with tempfile.TemporaryDirectory() as scratch:
            if try_case(recipe, Path(scratch) / case.name, seed):
                shutil.rmtree(case, ignore_errors=True)
                shutil.copytree(Path(scratch) / case.name, case)
                return
    sys.exit(f"{case}: every seed came too near a tie; use fewer experts or shorter samples")


def check_case(case: Path) -> bool:
    expected = read_json(case / "expected.json")
    samples = Encoder(case / "model").read(case / "data.jsonl")
    model = load_model(case / "model")
    steps = train(model, samples, expected["flags"])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copyfile(case / "model/config.json", Path(scratch) / "config.json")
        shutil.copyfile(case / "expected.safetensors", Path(scratch) / "model.safetensors")
        found = errors(load_model(case / "model"), (expected["steps"], load_model(Path(scratch))), (steps, model))
    shares = {key: error / expected["tolerance"][key] for key, error in found.items()}
    same_tokens = token_lists(samples) == expected["samples"]
    report = ", ".join(f"{key} {share:.2f}" for key, share in shares.items())
    print(f"{case}: {'same' if same_tokens else 'DIFFERENT'} tokens; errors in tolerances: {report}")
    return same_tokens and all(share <= 1 for share in shares.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMED_RECIPES, nargs="+", help="make these named cases, and not all of them")
    parser.add_argument("--check", type=Path, nargs="+", metavar="CASE", help="make nothing, and train on these again")
    parser.add_argument("--random", type=int, metavar="N", help="make N cases of random sizes, the families in turn")
    parser.add_argument("--seed", type=int, default=0, help="of the first random case")
    parser.add_argument("--out", type=Path, help=f"default: {FIXTURES}, or build/cases for random cases")
    options = parser.parse_args()
    torch.set_num_threads(1)  # the order of sums, and so the last digits, depend on it
    if options.check:
        passed = [check_case(case) for case in options.check]
        sys.exit(0 if all(passed) else 1)
    if options.random is None:
        for name in options.only or NAMED_RECIPES:
            make_case(NAMED_RECIPES[name], (options.out or FIXTURES) / name)
        return
    for seed in range(options.seed, options.seed + options.random):
        families = FAMILIES + FAMILIES_3_5
        family = families[seed % len(families)]
        case = (options.out or Path("build/cases")) / f"{seed}-{family}"
        make_case(case_recipes.random_recipe(Random(seed), family), case)


if __name__ == "__main__":
    main()
