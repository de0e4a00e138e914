"""The same as `avdialog train`. In the demo's folder, try: python train.py --model mixer --tag again"""

from avdialog.cli.main import main

if __name__ == "__main__":
    main("train")
