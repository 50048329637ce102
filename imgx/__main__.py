from imgx.cli.main import main

main(prog_name="imgx")
