from farmcore.cli.main import main

main(prog_name="hpcfarm")
