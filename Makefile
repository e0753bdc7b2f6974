PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SERVERS := .venv/servers
REFERENCES := .venv/references

.PHONY: demo test lint servers

demo: .venv/installed
	$(BIN)/cdnet demo

# One thread for each test process: two that each spin on every core slow each other many times over.
# Files keep their order, since by default those with fewest tests come last, and they are the slowest.
test: .venv/installed-dev
	@$(MAKE) --no-print-directory --keep-going servers || echo "Tests that need a missing server will be skipped."
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy cdnet
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cdnet needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. PyTorch is large, so this takes a few minutes."
	$(INSTALL) --editable .
	touch $@

# cuCIM's slide reader runs without a GPU, and without the CUDA libraries that its wheel asks for.
# The tests compare with scikit-survival. It needs pandas, which is kept apart, or PyArrow would import it in every process.
.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	if [ "$$(uname -s)" = Linux ]; then $(INSTALL) --no-deps cucim-cu13; fi
	rm -rf $(REFERENCES)
	$(INSTALL) --no-deps --target $(REFERENCES) scikit-survival pandas
	touch $@

# Real servers for the tests, which start them on loopback. They are only unpacked, so no service starts.
servers: $(foreach name,kubernetes node prometheus seaweedfs slurm,$(SERVERS)/$(name)/installed)

unpack = cd $(@D) && apt-get download -qq $(1) && for deb in *.deb; do dpkg --extract $$deb . && rm $$deb || exit 1; done

$(SERVERS)/kubernetes/installed:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
	touch $@

# What the kubelet needs to run pods. The kubelet itself comes with kubernetes-server.
$(SERVERS)/node/installed:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		runc=1.4.1 cni-plugins=1.3.0 coredns=1.8.4
	$(call unpack,containerd catatonit)
	touch $@

$(SERVERS)/prometheus/installed:
	rm -rf $(@D) && mkdir -p $(@D)
	$(call unpack,prometheus prometheus-pushgateway)
	touch $@

$(SERVERS)/seaweedfs/installed:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge seaweedfs=4.18
	touch $@

# The libraries are those of Slurm's that a slim Debian lacks.
$(SERVERS)/slurm/installed:
	rm -rf $(@D) && mkdir -p $(@D)
	$(call unpack,slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 libhwloc15 libnuma1)
	touch $@
