# Builds and tests the Android app without the Android SDK. docs/guides/android.md lists the required tools.
#   make apk [PANEL=name or directory] [NPU=1]   Build the APK. NPU=1 includes Qualcomm's delegate.
#   make android-test [TESTS=class names]        Build the APK and run the Kotlin tests.
#   make android-format                          Format the Kotlin sources.
#   make arm64-test                              Run the shipped models on an emulated ARM64 CPU.

ANDROID := android_demo
BUILD := $(ANDROID)/build
MAIN := $(ANDROID)/app/src/main
TEST := $(ANDROID)/app/src/test
APK := $(BUILD)/underglass.apk
# Android Studio's debug key, so that either build can update the other on a phone.
KEYSTORE := $(HOME)/.android/debug.keystore
# The target that installs the Python package, which bundles the panels.
ANDROID_NEEDS ?= .venv/.base

VERSIONS := $(shell sed -n 's/^\([a-zA-Z0-9]*\) = "\(.*\)"$$/\1=\2/p' $(ANDROID)/gradle/libs.versions.toml)
get_version = $(patsubst $1=%,%,$(filter $1=%,$(VERSIONS)))
MAIN_SOURCES := $(shell find $(MAIN) -name '*.kt')
TEST_SOURCES := $(shell find $(TEST) -name '*.kt')

# The panel's path is passed in the environment, so that the shell does not interpret its characters.
override ANDROID_PANEL := $(value PANEL)
export ANDROID_PANEL
unexport PANEL

# These processes are too short-lived to benefit from the JVM's optimizing compiler.
JAVA := java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx2g
FRAMEWORK := $(BUILD)/tools/org.robolectric.android-all.jar
R8 := $(JAVA) -cp $(BUILD)/tools/com.android.tools.r8.jar
KOTLINC := $(JAVA) -cp '$(BUILD)/tools/*' org.jetbrains.kotlin.cli.jvm.K2JVMCompiler -no-stdlib -Werror
build_classpath = $$(printf '%s:' $1)$(FRAMEWORK)
# Writes stdin to the target only if the content differs, so that dependents are rebuilt when a setting changes.
write_if_changed = mkdir -p $(@D) && cat > $@.new && { cmp -s $@.new $@ && rm $@.new || mv $@.new $@; }

.PHONY: apk arm64-test android-test android-format FORCE
.DELETE_ON_ERROR:
.PRECIOUS: $(BUILD)/%.profiles $(BUILD)/%/.fetched

apk: $(APK)
	@echo "Install it with: adb install -r $(APK)"

$(BUILD)/%.profiles: FORCE
	@echo $*$(if $(and $(filter app,$*),$(filter 1,$(NPU))),$(comma)npu) | { $(write_if_changed); }
comma := ,

# Fetches one profile of pom.xml. Each .aar is unpacked into a jar of its classes and its native libraries under jni/.
$(BUILD)/%/.fetched: $(BUILD)/%.profiles $(ANDROID)/pom.xml $(ANDROID)/gradle/libs.versions.toml
	rm -rf $(@D)
	MAVEN_OPTS="-Djansi.noreset=true -XX:TieredStopAtLevel=1 $$MAVEN_OPTS" mvn -B -q -f $(ANDROID)/pom.xml \
	    -P "$$(cat $<)" $(VERSIONS:%=-Dv.%) dependency:copy-dependencies \
	    -Dmdep.stripVersion -Dmdep.prependGroupId -DoutputDirectory=build/$*
	cd $(@D) && for aar in $$(find . -name '*.aar'); do unzip -qo $$aar && mv classes.jar $${aar%.aar}.jar || exit; done
	touch $@

# Concurrent Maven processes can corrupt their shared local repository.
$(BUILD)/app/.fetched: | $(BUILD)/tools/.fetched
$(BUILD)/test/.fetched: | $(BUILD)/app/.fetched

$(BUILD)/panel.txt: FORCE
	@{ printf '%s\n' "$$ANDROID_PANEL"; cksum -- "$$ANDROID_PANEL"/*.safetensors "$$ANDROID_PANEL"/*.tflite 2>&1; } \
	    | { $(write_if_changed); }

$(BUILD)/assets/catalog.json: $(BUILD)/panel.txt workflows/android_bundle.py bench/android/golden_data.py \
                              $(wildcard panels/*/*) | $(ANDROID_NEEDS)
	$(BIN)/python -m underglass bundle $${ANDROID_PANEL:+"--panel=$$ANDROID_PANEL"} -o $(@D)

# Android 12 has the Java 8 class library and few later APIs.
$(BUILD)/main.jar: $(MAIN_SOURCES) $(BUILD)/tools/.fetched $(BUILD)/app/.fetched
	$(KOTLINC) -Xjdk-release=8 -cp $(call build_classpath,$(BUILD)/app/*.jar) -d $@ $(MAIN_SOURCES)

$(BUILD)/classes.zip: $(BUILD)/main.jar
	$(R8) com.android.tools.r8.D8 --release --min-api $(call get_version,minSdk) \
	    --lib "$$(dirname "$$(dirname "$$(readlink -f "$$(command -v javac)")")")" --lib $(FRAMEWORK) \
	    --output $@ $< $(BUILD)/app/*.jar

# Replaces Gradle's manifest merger. Native libraries are extracted because Qualcomm's runtime loads them from files.
$(BUILD)/AndroidManifest.xml: $(MAIN)/AndroidManifest.xml
	mkdir -p $(@D)
	sed -e '/tools:node="remove"/d' -e 's/<manifest /&package="org.underglass.demo" /' \
	    -e 's/<application/& android:extractNativeLibs="true"/' $< > $@

$(KEYSTORE):
	mkdir -p $(@D)
	keytool -genkeypair -keystore $@ -storepass android -keypass android -alias androiddebugkey -keyalg RSA \
	    -validity 10950 -dname "CN=Android Debug,O=Android,C=US"

$(APK): $(BUILD)/classes.zip $(BUILD)/assets/catalog.json $(BUILD)/AndroidManifest.xml $(wildcard $(MAIN)/res/*/*) \
        | $(KEYSTORE)
	rm -rf $(BUILD)/parts && mkdir -p $(BUILD)/parts/lib
	aapt2 compile --dir $(MAIN)/res -o $(BUILD)/resources.zip
	aapt2 link -I $(FRAMEWORK) --manifest $(BUILD)/AndroidManifest.xml --warn-manifest-validation -A $(BUILD)/assets \
	    --min-sdk-version $(call get_version,minSdk) --target-sdk-version $(call get_version,targetSdk) \
	    --version-code 1 --version-name $(call get_version,app) -o $(BUILD)/unaligned.apk $(BUILD)/resources.zip
	unzip -q $< -d $(BUILD)/parts
	cp -r $(BUILD)/app/jni/arm64-v8a $(BUILD)/app/jni/x86_64 $(BUILD)/parts/lib
	cd $(BUILD)/parts && zip -qrD ../unaligned.apk .
	zipalign -f 4 $(BUILD)/unaligned.apk $(BUILD)/unsigned.apk
	apksigner sign --ks $(KEYSTORE) --ks-pass pass:android --v4-signing-enabled false --out $@.new $(BUILD)/unsigned.apk
	mv $@.new $@

$(BUILD)/vectors/vectors.json: $(ANDROID)/test_support/vectors.py $(BUILD)/assets/catalog.json \
                               $(wildcard core/*.py imaging/*.py imaging/*/*.py runtime/*.py runtime/*/*.py)
	$(BIN)/python $<

# The APK's x86-64 runtime, and a shim for Android's C library that lets a desktop JVM load it.
$(BUILD)/native/libc.so: $(ANDROID)/test_support/bionic.c $(BUILD)/app/.fetched
	mkdir -p $(@D) && cp $(BUILD)/app/jni/x86_64/libtensorflowlite_jni.so $(@D)
	nm -Du $(@D)/libtensorflowlite_jni.so | sed -n 's/.* \(.*\)@LIBC$$/FORWARD(\1)/p' > $(@D)/forwards.h
	echo 'LIBC { global: *; };' > $(@D)/versions.map
	$(CC) -shared -fPIC -O1 -fno-toplevel-reorder -I $(@D) -Wl,--version-script=$(@D)/versions.map $< -lm -o $@
	for name in m dl log; do ln -sf libc.so $(@D)/lib$$name.so; done

$(BUILD)/tests.jar: $(TEST_SOURCES) $(BUILD)/main.jar $(BUILD)/test/.fetched
	$(KOTLINC) -jvm-target 17 -cp $(call build_classpath,$(BUILD)/main.jar $(BUILD)/app/*.jar $(BUILD)/test/*.jar) \
	    -d $@ $(TEST_SOURCES)

# Robolectric takes the app's manifest, resources and assets from the APK itself.
$(BUILD)/config/com/android/tools/test_config.properties:
	mkdir -p $(@D)
	printf '%s\n' android_resource_apk=$(APK) android_merged_manifest=$(BUILD)/AndroidManifest.xml > $@

TESTS ?= $(subst /,.,$(patsubst $(TEST)/kotlin/%.kt,%,$(filter %Test.kt,$(TEST_SOURCES))))
android-test: $(APK) $(BUILD)/tests.jar $(BUILD)/vectors/vectors.json $(BUILD)/native/libc.so \
              $(BUILD)/config/com/android/tools/test_config.properties
	apksigner verify $(APK)
	$(ANDROID)/test_support/java org.junit.runner.JUnitCore $(TESTS)

android-format: $(BUILD)/format/.fetched
	$(JAVA) -cp '$(BUILD)/format/*' com.facebook.ktfmt.cli.Main --kotlinlang-style --enable-editorconfig \
	    $(MAIN_SOURCES) $(TEST_SOURCES)

# Python and LiteRT for ARM64. qemu looks for /proc/cpuinfo in the sysroot first, so that copy describes its CPU.
ARM64 := $(CURDIR)/$(BUILD)/arm64
$(BUILD)/arm64/.ready: | $(ANDROID_NEEDS)
	micromamba create -q -y -p "$(ARM64)" --platform linux-aarch64 -c conda-forge --no-pyc \
	    python=3.11 sysroot_linux-aarch64=2.34 libstdcxx
	$(BIN)/python -m pip install -q --target "$(ARM64)/lib/python3.11/site-packages" --only-binary=:all: --no-compile \
	    --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
	    --python-version 3.11 $$($(BIN)/python -m pip freeze | grep -iE '^(ai.edge.litert|numpy)==')
	mkdir -p "$(ARM64)/aarch64-conda-linux-gnu/sysroot/proc"
	cp $(ANDROID)/test_support/cpuinfo "$(ARM64)/aarch64-conda-linux-gnu/sysroot/proc"
	touch $@

arm64-test: $(BUILD)/arm64/.ready
	$(BIN)/pytest -v tests/bench/test_arm64.py
