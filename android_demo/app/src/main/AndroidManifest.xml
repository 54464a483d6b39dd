<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android"
    xmlns:tools="http://schemas.android.com/tools">

    <uses-permission android:name="android.permission.CAMERA" />
    <!-- Gradle's manifest merger adds these if a library declares them or declares no SDK level. -->
    <uses-permission android:name="android.permission.INTERNET" tools:node="remove" />
    <uses-permission android:name="android.permission.READ_EXTERNAL_STORAGE" tools:node="remove" />
    <uses-permission android:name="android.permission.READ_PHONE_STATE" tools:node="remove" />
    <uses-permission android:name="android.permission.WRITE_EXTERNAL_STORAGE" tools:node="remove" />

    <uses-feature android:name="android.hardware.camera" android:required="false" />
    <uses-feature android:name="android.hardware.camera.front" android:required="false" />

    <instrumentation android:name=".HeadlessBenchmark" android:targetPackage="org.underglass.demo" />

    <application
        android:name=".App"
        android:allowBackup="false"
        android:icon="@mipmap/icon"
        android:label="Underglass"
        android:largeHeap="true"
        android:theme="@style/Underglass">

        <uses-native-library android:name="libcdsprpc.so" android:required="false" />
        <uses-native-library android:name="libOpenCL.so" android:required="false" />
        <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />

        <activity
            android:name=".ui.CameraActivity"
            android:configChanges="orientation|screenSize|screenLayout|smallestScreenSize|uiMode"
            android:exported="true">
            <intent-filter>
                <action android:name="android.intent.action.MAIN" />
                <category android:name="android.intent.category.LAUNCHER" />
            </intent-filter>
        </activity>
        <activity
            android:name=".ui.CalibrationActivity"
            android:configChanges="orientation|screenSize|screenLayout|smallestScreenSize|uiMode" />
        <!-- A separate process excludes the camera screen's models from the memory measurements. -->
        <activity
            android:name=".ui.BenchmarkActivity"
            android:configChanges="orientation|screenSize|screenLayout|smallestScreenSize|uiMode"
            android:process=":benchmark" />
    </application>
</manifest>
