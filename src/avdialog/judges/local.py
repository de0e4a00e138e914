from avdialog.scoring.scored import Metric


def local_judge() -> Metric:
    raise NotImplementedError
