"""A script that only launches a run."""

import sys

import train

if __name__ == "__main__":
    train.main(sys.argv[1:])
