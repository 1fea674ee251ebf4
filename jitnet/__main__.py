from jitnet.cli.main import main

main(prog_name="jitnet")
