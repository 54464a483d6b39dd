package org.underglass.demo

import android.content.pm.PackageManager
import org.junit.Assert.assertEquals
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.RuntimeEnvironment
import org.robolectric.annotation.GraphicsMode
import org.underglass.demo.ui.BenchmarkActivity
import org.underglass.demo.ui.CalibrationActivity
import org.underglass.demo.ui.CameraActivity

/** Tests the manifest of the built APK. */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class ManifestTest {
    private fun getPackageInfo(flags: Int) =
        RuntimeEnvironment.getApplication().run { packageManager.getPackageInfo(packageName, flags) }

    @Test
    fun requestsOnlyTheCameraPermission() {
        val permissions = getPackageInfo(PackageManager.GET_PERMISSIONS).requestedPermissions
        assertEquals(listOf("android.permission.CAMERA"), permissions!!.toList())
    }

    @Test
    fun declaresEachActivityClass() {
        val declaredNames = getPackageInfo(PackageManager.GET_ACTIVITIES).activities!!.map { it.name }
        val activityClasses = listOf(CameraActivity::class, CalibrationActivity::class, BenchmarkActivity::class)
        assertEquals(activityClasses.map { it.java.name }.toSet(), declaredNames.toSet())
    }
}
