package org.underglass.demo.ui

import android.content.Intent
import org.junit.Assert.assertFalse
import org.junit.Assert.assertTrue
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.Robolectric
import org.robolectric.Shadows.shadowOf
import org.robolectric.annotation.GraphicsMode
import org.underglass.demo.FakeDevice
import org.underglass.demo.TfliteRobolectricRunner

/** Tests the benchmark screen. */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class BenchmarkActivityTest {
    /** Runs UI tasks until [activity] shows a match of [pattern], for at most about a minute. */
    private fun waitUntilTextShown(activity: BenchmarkActivity, pattern: String) {
        repeat(3000) {
            if (activity.isTextShown(pattern)) return
            Thread.sleep(20)
            shadowOf(activity.mainLooper).idle()
        }
    }

    @Test
    fun showsEachAcceleratorAndStopsWhenPaused() {
        val device = FakeDevice()
        val intent = Intent().putExtra("panel", "toled")
        val controller = Robolectric.buildActivity(BenchmarkActivity::class.java, intent).setup()
        val activity = controller.get()
        activity.clickButton("Start")
        waitUntilTextShown(activity, "photo 2048x1024")
        controller.pause()
        device.waitUntilIdle()
        activity.assertTextShown("NPU: this build has no Qualcomm delegate")
        activity.assertTextShown("CPU: median [\\d.]+ ms, p95 [\\d.]+ ms\nstartup \\d+ ms, peak \\d+ MB")
        assertFalse(activity.isTextShown("dgformer"))
        assertTrue(activity.findButton("Start").isEnabled)
        activity.saveScreenshot("benchmark")
        device.gallery.deleteFiles()
    }
}
