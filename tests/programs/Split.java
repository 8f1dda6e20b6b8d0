// main calls outer, which calls heavy and light. They spin in leaf, in the ratio 3:1.
// It runs for as many seconds of CPU time as its argument says.

import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

public class Split {
    static volatile int sink;

    static int leaf(int turns) {
        int sum = 1;
        for (int turn = 0; turn < turns; turn++) sum = (sum * 31 + turn) ^ (sum >>> 7);
        return sum;
    }

    static int heavy(int turns) {
        return leaf(3 * turns) + 1;
    }

    static int light(int turns) {
        return leaf(turns) + 1;
    }

    static int outer(int turns) {
        return heavy(turns) ^ light(turns);
    }

    public static void main(String[] arguments) {
        ThreadMXBean threads = ManagementFactory.getThreadMXBean();
        for (int call = 0; call < 20000; call++) sink = outer(10);
        double end = threads.getCurrentThreadCpuTime() + 1e9 * Double.parseDouble(arguments[0]);
        System.out.println("ready");
        // Uneven turns keep the calls out of step with the samples.
        while (threads.getCurrentThreadCpuTime() < end) sink = outer(500000 + (int) (Math.random() * 500000));
    }
}
