"""The same as `avdialog evaluate`. In the demo's folder, try: python evaluate.py --run models/mixer --dstc 7"""

from avdialog.cli.main import main

if __name__ == "__main__":
    main("evaluate")
