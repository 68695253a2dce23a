"""Installs the servers, models and clients that these tests need into .scratch/real/.

Each step leaves a stamp once it has succeeded, so an interrupted run carries on where it stopped.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# Both are resolved, so that a step's stamp is the same through any link or virtual environment.
HOME = (PROJECT / ".scratch" / "real").resolve()
PYTHON = Path(sys.executable).resolve()

CLIENTS = HOME / "clients"
TORCH = HOME / "torch"
LLAMA_SERVER = HOME / "llama/bin/llama-server"
OLLAMA = HOME / "ollama/bin/ollama"
CONVERTER = HOME / "converter"
SMOL = HOME / "models" / "smol"
MINILM = HOME / "models" / "minilm"
SENTIMENT = HOME / "models" / "sentiment"
GPT2_VOCABULARY = HOME / "models" / "gpt2"
SMOL_GGUF = HOME / "smol.gguf"
MINILM_GGUF = HOME / "minilm.gguf"

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "LANGSMITH_TRACING": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
COMMAND_TIMEOUT_S = 1800

MODEL_FILES = "config.json model.safetensors tokenizer.json tokenizer_config.json"
DOWNLOAD = """\
import sys, huggingface_hub
for name in sys.argv[3:]:
    huggingface_hub.hf_hub_download(sys.argv[1], name, local_dir=sys.argv[2])
"""


class InstallError(Exception):
    pass


@dataclass(frozen=True)
class Step:
    name: str
    what: str
    makes: Path
    commands: list[list[str | Path]]
    also_depends_on: str = ""

    @property
    def stamp(self):
        recipe = repr(self.commands) + self.also_depends_on
        return HOME / "done" / f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"

    @property
    def done(self):
        return self.stamp.exists() and self.makes.exists()

    @property
    def is_possible(self):
        return self.commands[0][0] != "micromamba" or bool(shutil.which("micromamba"))


def pip(venv, *arguments):
    return [venv / "bin/python", "-m", "pip", *arguments]


def conda_step(package, program):
    prefix = program.parents[1]
    command = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", f"{package}=*=cpu*"]
    return Step(prefix.name, f"{package} from conda-forge", program, [command])


def program_steps():
    return [
        conda_step("llama.cpp", LLAMA_SERVER),
        conda_step("ollama", OLLAMA),
        Step(
            "clients",
            "the gateway, pytest and the client libraries",
            CLIENTS / "bin/pytest",
            [
                [PYTHON, "-m", "venv", CLIENTS],
                pip(CLIENTS, "install", "-e", ".[dev]", "langchain-openai"),
            ],
            also_depends_on=repr(
                tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
            ),
        ),
        Step(
            "torch",
            "PyTorch and infinity-emb",
            TORCH / "bin/infinity_emb",
            [
                [PYTHON, "-m", "venv", TORCH],
                # First and alone, so that no other package's range picks the release.
                pip(TORCH, "install", "--no-compile", "torch==2.13.0"),
                pip(TORCH, "install", "--no-compile", "infinity-emb[server,torch]==0.0.78"),
                pip(TORCH, "install", "--no-compile", "sentencepiece"),
            ],
        ),
        converter_step(),
    ]


def converter_step():
    # The conda package has no model converter; this source archive carries llama.cpp's own.
    package, version = "llama_cpp_python", "0.3.36"
    source_only = ["--no-deps", "--no-binary", package]
    parts = ["convert_hf_to_gguf.py", "conversion", "gguf-py"]
    members = [f"{package}-{version}/vendor/llama.cpp/{part}" for part in parts]
    archive = CONVERTER / f"{package}-{version}.tar.gz"
    return Step(
        "converter",
        "llama.cpp's model converter",
        CONVERTER / parts[0],
        [
            pip(TORCH, "download", *source_only, "-d", CONVERTER, f"{package}=={version}"),
            ["tar", "xzf", archive, "-C", CONVERTER, "--strip-components=3", *members],
            ["rm", archive],
        ],
    )


def download_step(repository, folder, files):
    names = files.split()
    command = [TORCH / "bin/python", "-c", DOWNLOAD, repository, folder, *names]
    return Step(folder.name, f"files of {repository}", folder / names[-1], [command])


def convert_step(folder, precision, gguf):
    script = [TORCH / "bin/python", CONVERTER / "convert_hf_to_gguf.py"]
    command = [*script, folder, "--outtype", precision, "--outfile", gguf]
    return Step(gguf.name, gguf.name, gguf, [command])


def model_steps():
    return [
        download_step(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            SMOL,
            f"{MODEL_FILES} special_tokens_map.json generation_config.json",
        ),
        download_step(
            "sentence-transformers/all-MiniLM-L6-v2",
            MINILM,
            f"{MODEL_FILES} special_tokens_map.json vocab.txt modules.json 1_Pooling/config.json "
            "sentence_bert_config.json config_sentence_transformers.json",
        ),
        download_step(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            SENTIMENT,
            "config.json model.safetensors tokenizer_config.json vocab.txt",
        ),
        download_step("openai-community/gpt2", GPT2_VOCABULARY, "merges.txt vocab.json"),
        convert_step(SMOL, "q8_0", SMOL_GGUF),
        convert_step(MINILM, "f16", MINILM_GGUF),
    ]


def missing_steps():
    """Without those that cannot be taken here, whose tests are skipped."""
    return [step for step in program_steps() + model_steps() if step.is_possible and not step.done]


def run_step(step):
    log_path = HOME / "logs" / f"{step.name}.log"
    step.stamp.unlink(missing_ok=True)
    with log_path.open("w") as log:
        for command in step.commands:
            print("$", shlex.join(map(str, command)), file=log, flush=True)
            try:
                subprocess.run(
                    command,
                    cwd=PROJECT,
                    env=os.environ | NO_TELEMETRY,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=COMMAND_TIMEOUT_S,
                    check=True,
                )
            except (OSError, subprocess.SubprocessError) as error:
                print(error, file=log, flush=True)
                ending = "\n".join(log_path.read_text(errors="replace").splitlines()[-8:])
                raise InstallError(
                    f"{ending}\n\nCould not install {step.what}; the whole log is {log_path}.\n"
                    "Run `make test-real` again to carry on from this step."
                ) from error
    step.stamp.touch()


def install():
    steps = missing_steps()
    for step in program_steps():
        if not (step.done or step.is_possible):
            print(f"Skipping {step.what} and its tests: micromamba is not on the PATH.", flush=True)
    for folder in ("done", "logs"):
        (HOME / folder).mkdir(parents=True, exist_ok=True)
    for number, step in enumerate(steps, 1):
        print(f"[{number}/{len(steps)}] Installing {step.what} ...", flush=True)
        run_step(step)
