from rdmad.server.main import main

main(prog_name="rdmad")
