"""The same as `avdialog preprocess`. In the demo's folder, try: python data/preprocess.py --model mixer"""

from avdialog.cli.main import main

if __name__ == "__main__":
    main("preprocess")
