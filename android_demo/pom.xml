<?xml version="1.0" encoding="UTF-8"?>
<!-- Used only to download libraries. android.mk selects a profile and passes the versions in gradle/libs.versions.toml. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>org.underglass</groupId>
  <artifactId>android-libraries</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <!-- An .aar declares its .aar dependencies as jars, so transitive dependencies are excluded and listed explicitly. -->
  <profiles>
    <profile>
      <id>tools</id>
      <dependencies>
        <dependency><groupId>org.jetbrains.kotlin</groupId><artifactId>kotlin-compiler</artifactId><version>${v.kotlin}</version></dependency>
        <dependency><groupId>com.android.tools</groupId><artifactId>r8</artifactId><version>${v.r8}</version></dependency>
        <dependency><groupId>org.robolectric</groupId><artifactId>android-all</artifactId><version>${v.android}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>app</id>
      <dependencies>
        <dependency><groupId>org.jetbrains.kotlin</groupId><artifactId>kotlin-stdlib</artifactId><version>${v.kotlin}</version></dependency>
        <dependency><groupId>org.tensorflow</groupId><artifactId>tensorflow-lite</artifactId><version>${v.tflite}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
        <dependency><groupId>org.tensorflow</groupId><artifactId>tensorflow-lite-api</artifactId><version>${v.tflite}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
        <dependency><groupId>org.tensorflow</groupId><artifactId>tensorflow-lite-gpu</artifactId><version>${v.tflite}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
        <dependency><groupId>org.tensorflow</groupId><artifactId>tensorflow-lite-gpu-api</artifactId><version>${v.tfliteGpuApi}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>npu</id>
      <dependencies>
        <dependency><groupId>com.qualcomm.qti</groupId><artifactId>qnn-litert-delegate</artifactId><version>${v.qnn}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
        <dependency><groupId>com.qualcomm.qti</groupId><artifactId>qnn-runtime</artifactId><version>${v.qnn}</version><type>aar</type>
          <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>test</id>
      <dependencies>
        <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>${v.junit}</version></dependency>
        <dependency><groupId>org.robolectric</groupId><artifactId>robolectric</artifactId><version>${v.robolectric}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>format</id>
      <dependencies>
        <dependency><groupId>com.facebook</groupId><artifactId>ktfmt</artifactId><version>${v.ktfmt}</version></dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
