import org.jetbrains.kotlin.gradle.dsl.JvmTarget

plugins {
    alias(libs.plugins.android)
    alias(libs.plugins.kotlin)
}

// `underglass bundle -o android_demo/build/assets` and `make apk` both write the models to this directory.
val assetsDirectory = rootProject.file("build/assets")

android {
    namespace = "org.underglass.demo"
    compileSdk = libs.versions.targetSdk.get().toInt()

    defaultConfig {
        minSdk = libs.versions.minSdk.get().toInt()
        targetSdk = compileSdk
        versionCode = 1
        versionName = libs.versions.app.get()
        ndk.abiFilters += listOf("arm64-v8a", "x86_64")
    }

    // A debuggable build runs the pixel loops far more slowly, so the release build is signed for installation too.
    buildTypes.getByName("release").signingConfig = signingConfigs.getByName("debug")
    sourceSets.getByName("main").assets.srcDir(assetsDirectory)
    // Qualcomm's runtime loads its libraries from files.
    packaging.jniLibs.useLegacyPackaging = true

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

kotlin.compilerOptions.jvmTarget = JvmTarget.JVM_17

dependencies {
    implementation(libs.bundles.inference)
    // These let the IDE resolve the tests. Run them with `make android-test`, which builds their vectors and runtime.
    testImplementation(libs.junit)
    testImplementation(libs.robolectric)
}

tasks.named("preBuild") {
    val catalog = assetsDirectory.resolve("catalog.json")
    doFirst { check(catalog.isFile) { "$catalog is missing; run `underglass bundle -o android_demo/build/assets`" } }
}
