BIN := .venv/bin
ENVIRONMENT := .venv/.built

.PHONY: lab test long-tests lessons-without-vulkan lint install-check conformance onnx-conformance refusals layouts fuzz bench gallery export-check screenshots course

lab: $(ENVIRONMENT)
	$(BIN)/jupyter lab notebooks/00-contents.ipynb $(LAB_FLAGS)

test: lint
	PATH="$(CURDIR)/$(BIN):$$PATH" npm test
	$(BIN)/pytest -n 2 --dist loadgroup -m "not long"

long-tests: $(ENVIRONMENT)
	$(BIN)/pytest -n 2 --dist loadgroup -m long

lessons-without-vulkan: $(ENVIRONMENT)
	VK_LOADER_DRIVERS_DISABLE='*' $(BIN)/pytest -n 2 tests/course/test_lessons.py

lint: $(ENVIRONMENT) node_modules
	PATH="$(CURDIR)/$(BIN):$$PATH" npm run lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-check:
	scripts/check-install

conformance: $(ENVIRONMENT)
	PYTHONPATH=tests $(BIN)/python tests/conformance/sweep.py --table docs/conformance.md $(SWEEP_FLAGS)

onnx-conformance: $(ENVIRONMENT)
	PYTHONPATH=tests $(BIN)/python tests/conformance/onnx_nodes.py --table docs/conformance.md $(SWEEP_FLAGS)

refusals: $(ENVIRONMENT)
	PYTHONPATH=tests $(BIN)/python tests/conformance/refusals.py $(SWEEP_FLAGS)

layouts: $(ENVIRONMENT)
	PYTHONPATH=tests $(BIN)/python tests/conformance/layouts.py $(SWEEP_FLAGS)

fuzz: $(ENVIRONMENT)
	$(BIN)/python tests/random_programs.py

bench: $(ENVIRONMENT)
	$(BIN)/pip install --no-deps ncnn pnnx openvino  # peers, without their OpenCV and telemetry
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/vulkan.py
	$(BIN)/python benchmarks/from_onnx.py
	$(BIN)/python benchmarks/ways_in.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/single_ops.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/figures.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/decode_step.py
	$(BIN)/python benchmarks/steering.py
	$(BIN)/python benchmarks/own_kernel.py
	$(BIN)/python benchmarks/memory.py

gallery: $(ENVIRONMENT)
	$(BIN)/python docs/gallery/make.py

export-check: $(ENVIRONMENT)
	$(BIN)/python scripts/check_exports.py

screenshots: $(ENVIRONMENT)
	$(BIN)/python docs/images/make.py

course: $(ENVIRONMENT)
	$(BIN)/python scripts/render_course.py

node_modules: package-lock.json | $(ENVIRONMENT)
	PATH="$(CURDIR)/$(BIN):$$PATH" npm ci --no-audit --no-fund
	touch $@

$(ENVIRONMENT): environment.yml pyproject.toml
	scripts/build-environment
	touch $@
