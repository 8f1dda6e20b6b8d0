/** Four threads take turns to sleep inside one monitor. */
public class Monitors {
    static synchronized void hold() throws InterruptedException {
        Thread.sleep(20);
    }

    public static void main(String[] arguments) {
        for (int thread = 0; thread < 4; thread++) {
            new Thread(() -> {
                try {
                    for (int round = 0; round < 10; round++) hold();
                } catch (InterruptedException error) {
                    throw new IllegalStateException(error);
                }
            }).start();
        }
    }
}
