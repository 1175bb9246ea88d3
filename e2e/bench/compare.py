"""Time Shoal beside its rivals, in one run on this machine. `cargo xtask bench` calls this."""

import argparse

import calls
import collectives
import control_plane
import federated
import pods
import python_calls
import recovery
import shapes
import tables
import training

SUITES = {
    "collectives": collectives,
    "python": python_calls,
    "calls": calls,
    "recovery": recovery,
    "training": training,
    "tables": tables,
    "federated": federated,
    "shapes": shapes,
    "pods": pods,
    "operator": control_plane,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    suites = parser.add_subparsers(required=True)
    for name, module in SUITES.items():
        suite = suites.add_parser(name, help=module.__doc__)
        suite.add_argument("--rounds", type=int, default=3, help="figures are medians over these")
        suite.set_defaults(main=module.main)
        module.add_arguments(suite)
    arguments = parser.parse_args()
    arguments.main(arguments)


if __name__ == "__main__":
    main()
