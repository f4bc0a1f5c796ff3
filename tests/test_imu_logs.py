import numpy as np
import pytest

from bitloc import BitlocError, BitlocWarning
from bitloc.io.imu import read_imu


@pytest.mark.parametrize(
    "text",
    [
        "stamp,gx,gy,gz,ax,ay,az\n1.5,0.1,0.2,0.3,0,0,9.8", "1.5 0.1 0.2 0.3 0 0 9.8",
        "\ufefftime;ax;ay;az;gx;gy;gz;temp\r\n1,5;0;0;9,8;0,1;0,2;0,3;21\r\n",
    ],
)  # fmt: skip
def test_an_imu_log_reads_as_people_save_it(tmp_path, text):
    (tmp_path / "imu.csv").write_bytes(text.encode())
    assert read_imu(tmp_path / "imu.csv").tolist() == [[1.5, 0.1, 0.2, 0.3, 0, 0, 9.8]]


def test_imu_logs_in_degrees_swapped_or_from_euroc(tmp_path, data):
    (log := tmp_path / "imu.csv").write_text("stamp,gx [deg/s],gy [deg/s],gz [deg/s],ax,ay,az\n1,0,0,9,0,0,1")
    with pytest.warns(BitlocWarning, match="deg/s"):
        assert read_imu(log)[0, 3] == pytest.approx(np.radians(9))
    log.write_text("1 0 0 9.8 0 0 0.1")
    with pytest.raises(BitlocError, match="before the rates"):
        read_imu(log)
    euroc = read_imu(data / "formats/imu/euroc_imu0.csv")
    assert len(euroc) == 1000 and euroc[0, [0, 3, 4]] == pytest.approx((1403715273.262, 0.0775, 9.087), abs=1e-3)
