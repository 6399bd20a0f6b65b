"""Run agent frameworks, unchanged, against `minillm serve`. Each must finish jobs with tools, typed output and streams.

    python tools/check_agents.py [--model MODEL] [--venv FOLDER] [--threads N] [JOB]...

It installs openai-agents, pydantic-ai, instructor and LangChain from PyPI into a virtual environment of their own,
starts a server on loopback, and runs `agent_jobs.py` there. The exit status is 1 if a job fails.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import venv
from pathlib import Path

PACKAGES = ["openai-agents", "pydantic-ai-slim[openai,anthropic]", "instructor", "langchain", "langchain-openai"]
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
}


def installed(folder: Path) -> Path:
    """The environment's Python."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return python


def run_jobs(python: Path, url: str, jobs: list[str]) -> int:
    # None of the caller's keys, proxies or tracing settings reach the frameworks.
    environment = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ} | NO_TRACING
    environment |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
    environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
    return subprocess.run([python, "-I", Path(__file__).with_name("agent_jobs.py"), *jobs], env=environment).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="part of the names of the jobs to run; by default all")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--venv", type=Path, help="keep the frameworks here, and not in a temporary folder")
    parser.add_argument("--threads")
    options = parser.parse_args()
    # The jobs repeat one call, which lookup could guess whole in one step, and so send in one piece.
    serve = [sys.executable, "-m", "minillm", "serve", options.model, "--port", "0", "-c", "4096", "--no-speculate"]
    serve += ["--threads", options.threads] if options.threads else []
    with tempfile.TemporaryDirectory() as temporary:
        python = installed(options.venv or Path(temporary))
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stderr:
                    sys.stderr.write(line)
                    if address := re.search(r"http://127\.0\.0\.1:\d+", line):
                        threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                        return run_jobs(python, address[0], options.jobs)
                return 1
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main())
