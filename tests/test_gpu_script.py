from bench import gpu


def test_the_gpu_script_rehearses_on_the_cpu(capsys):
    gpu.main()  # exits if bf16 parity fails
    assert capsys.readouterr().out.count("log-prob error") == 4
