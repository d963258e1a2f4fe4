"""The Python tests' options.

They are not in python/conftest.py, because pytest takes the name in `--device NAME` for a path and
then looks no deeper than this folder for options.
"""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the operator table's full cross")
    parser.addoption("--case", help="run one case of the operator table, as a failure prints it")
    parser.addoption(
        "--device",
        action="append",
        metavar="NAME",
        help="run only this device's tests; may be repeated. Tests without a device are the CPU's",
    )
    parser.addoption(
        "--thorough",
        action="store_true",
        help="give accelerators as many cases as the CPU: the pairwise table, and every dtype",
    )
