"""Show a run or a comparison on one self-contained HTML page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.errors import InputError
from dasgd_node.report.wording import printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="the --out folder of a run or a comparison, or node folders copied from devices",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="default: report.html in the first DIR"
    )
    parser.add_argument(
        "--figures", choices=("png", "svg"), help="also write each figure to report-figures/"
    )
    parser.add_argument(
        "--tensorboard", action="store_true", help="also write event files to report-tensorboard/"
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.launch.comparison.listing import LISTING
    from dasgd_node.node.folder import storing
    from dasgd_node.report import boards
    from dasgd_node.report.comparison import load_comparison
    from dasgd_node.report.comparison_report import comparison_report
    from dasgd_node.report.page import write_figures, write_page
    from dasgd_node.report.run_report import run_report
    from dasgd_node.report.runs import load_run
    from dasgd_node.report.style import styled

    folders: list[Path] = arguments.folders
    page: Path = arguments.out or folders[0] / "report.html"
    # A slip such as `--out run/summary.json` must not overwrite a result.
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it must end in .html, unlike {page}")
    with storing(folders[0], "read"):
        compared = [folder for folder in folders if (folder / LISTING).exists()]
    if compared and folders[1:]:
        raise InputError(f"{compared[0]} holds a comparison; report on it alone")
    with styled():
        if compared:
            cases = load_comparison(folders[0])
            report, curves = comparison_report(cases), boards.boards_of_comparison(cases)
        else:
            found = load_run(*folders)
            report, curves = run_report(found), boards.boards_of_run(found)
        with storing(page):
            page.parent.mkdir(parents=True, exist_ok=True)
        write_page(report, folders[0].resolve().name, page)
        print(printable(f"{report.headline}."))
        print(printable(f"The report is {page}"), flush=True)
        if arguments.figures:
            figures = page.with_name(f"{page.stem}-figures")
            write_figures(report, figures, arguments.figures)
            print(printable(f"The figures are in {figures}"))
    if arguments.tensorboard:
        events = page.with_name(f"{page.stem}-tensorboard")
        boards.write_boards(curves, events)
        print(printable(f"TensorBoard's --logdir is {events}"))
