"""The README and the manual: their code runs, their links and paths resolve, and the reference is complete."""

import inspect
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import reduce
from pathlib import Path

import pytest

import copula_ppl as cp

REPOSITORY_ROOT = Path(__file__).parents[1]
README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
MANUAL_PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))
PAGES = [README_PATH, *MANUAL_PAGES]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

SETUP_SOURCE = """
import gc, os, warnings
gc.set_threshold(100_000)
os.environ.update(MPLBACKEND="agg", TQDM_DISABLE="1", TMPDIR=output_directory)
os.chdir(output_directory)
from sklearn.exceptions import ConvergenceWarning
warnings.simplefilter("error", ConvergenceWarning)
"""


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_page_name(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


def extract_prose(page):
    return CODE_BLOCK_PATTERN.sub("", read_page(page))


def extract_script(page):
    """Return the Python blocks of `page` at their original line numbers, except those that need a cluster."""
    markdown = read_page(page)
    source = ""
    for block in CODE_BLOCK_PATTERN.finditer(markdown):
        if block[1] == "python" and "jax.distributed" not in block[2]:
            source += "\n" * (markdown.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", extract_prose(page)) if "://" not in link]


@pytest.fixture(scope="module")
def process_pool(tmp_path_factory):
    """Yield one worker process, in which the pages share a compilation cache that is separate from other tests'."""
    setup_arguments = SETUP_SOURCE, {"output_directory": str(tmp_path_factory.mktemp("docs"))}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, setup_arguments) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if extract_script(page)], ids=get_page_name)
def test_code_blocks_run(page, process_pool):
    namespace = {"__name__": "__main__", "source": extract_script(page), "path": str(page)}
    process_pool.submit(exec, "exec(compile(source, path, 'exec'))", namespace).result()


def test_links_resolve():
    broken_links = []
    for page in PAGES:
        for link in find_relative_links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken_links.append(f"{get_page_name(page)}: {link}")
    assert not broken_links


def test_quoted_repository_paths_exist():
    missing_paths = [
        f"{get_page_name(page)}: {path}"
        for page in PAGES
        for path in re.findall(r"\b(?:copula_ppl|examples|tests)/[\w/*]*(?:\.\w+)?", read_page(page))
        if not any(REPOSITORY_ROOT.glob(path))
    ]
    assert not missing_paths


def test_readme_links_every_page():
    linked_paths = {REPOSITORY_ROOT / link.partition("#")[0] for link in find_relative_links(README_PATH)}
    assert not set(MANUAL_PAGES) - linked_paths


def test_architecture_names_exist_in_the_package():
    source_paths = list(Path(cp.__file__).parent.rglob("*.py"))
    package_names = {path.stem for path in source_paths}
    package_names.update(*(re.findall(r"\w+", path.read_text(encoding="utf-8")) for path in source_paths))
    prose = extract_prose(DOCS_DIRECTORY / "architecture.md").partition("## Testing")[0]
    documented_names = {name for span in re.findall(r"`([\w.]+)`", prose) for name in span.split(".")}
    assert not documented_names - package_names


def test_api_reference_lists_every_public_name_with_valid_parameters():
    documented_members = set()
    namespace = None
    api_reference = read_page(DOCS_DIRECTORY / "reference" / "api.md")
    for first_column in re.findall(r"^(?:\| (.*?) \|.*)?$", api_reference, re.MULTILINE):
        if not first_column:
            namespace = None
        elif first_column.startswith("`cp."):  # A table's header, such as `cp.priors.`
            namespace = reduce(getattr, first_column.strip("`.").split(".")[1:], cp)
        elif namespace is not None:
            for name, signature in re.findall(r"`(\w+)(?:\((.*?)\))?`", first_column):
                documented_members.add((namespace, name))
                member = getattr(namespace, name)
                if documented_parameters := re.findall(r"\w+", signature):
                    parameters = inspect.signature(member).parameters
                    matching_parameters = [parameter for parameter in parameters if parameter in documented_parameters]
                    assert matching_parameters == documented_parameters, name

    modules = [cp, *filter(inspect.ismodule, map(vars(cp).get, cp.__all__))]
    public_members = {
        (module, name) for module in modules for name in module.__all__ if not inspect.ismodule(getattr(module, name))
    }
    for cls in (cp.MultiTaskCopula, cp.JointDistribution, cp.CollectiveLinkGP):
        for name, member in inspect.getmembers(cls, inspect.isfunction):
            if member.__module__.startswith("copula_ppl") and not name.startswith("_"):
                public_members.add((cls, name))
    assert not public_members - documented_members
