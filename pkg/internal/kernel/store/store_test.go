package store

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestUnchangedMapsAreReused(t *testing.T) {
	dir := newDir(t)
	first := started(t, dir, 64, 10)
	second := open(t, dir, firstLayout(64), 1)
	equal(t, "report", commit(t, second), Report{Found: 1})
	equal(t, "number of maps", len(second.Maps()), len(firstLayout(64).Maps)-1)
	for name, m := range second.Maps() {
		equal(t, "ID of "+name, idOf(m), idOf(first.maps[name]))
	}
	equal(t, "pins", pinnedNames(t, dir), []string{"2-v1", "current"})
}

func TestSecondLayoutKeepsEveryEntry(t *testing.T) {
	const many, few = 60000, 20 // many takes more than one batch
	dir := newDir(t)
	old := started(t, dir, many, many)
	perCPU, widePerCPU := make([]uint32, ebpf.MustPossibleCPU()), make([]uint64, ebpf.MustPossibleCPU())
	for cpu := range perCPU {
		perCPU[cpu], widePerCPU[cpu] = uint32(cpu+5), uint64(cpu+5)
	}
	pins, ranges := map[keyV2]uint64{}, map[prefixKey]uint64{}
	for i := 1; i <= few; i++ {
		oldKey, _ := flowV1(i)
		newKey, _ := flowV2(i)
		pins[newKey], ranges[prefixOf(i)] = uint64(i), uint64(i)
		check(t, errors.Join(old.maps["pins"].Put(oldKey, uint32(i)), old.maps["ranges"].Put(prefixOf(i), uint32(i))))
	}
	check(t, errors.Join(old.maps["links"].Put(uint32(3), uint32(33)), old.maps["beat"].Put(uint32(0), uint32(44)),
		old.maps["counters"].Put(uint32(2), perCPU)))

	s := open(t, dir, secondLayout(many+1), 2)
	equal(t, "report", commit(t, s), Report{
		Found:    1,
		Migrated: map[string]int{"flows": many, "pins": few, "ranges": few, "links": 1, "beat": 1, "counters": 1},
	})
	got := dump[keyV2, valueV2](t, s.maps["flows"])
	for key, want := range flows(flowV2, many) {
		if got[key] != want {
			t.Fatalf("flow %+v is %+v, want %+v", key, got[key], want)
		}
	}
	equal(t, "pins", dump[keyV2, uint64](t, s.maps["pins"]), pins)
	equal(t, "ranges", dump[prefixKey, uint64](t, s.maps["ranges"]), ranges)
	equal(t, "link", dump[uint32, uint64](t, s.maps["links"])[3], 33)
	equal(t, "beat", dump[uint32, uint64](t, s.maps["beat"])[0], 44)
	equal(t, "counter", dump[uint32, []uint64](t, s.maps["counters"])[3], make([]uint64, len(perCPU)))
	var counter []uint64
	check(t, s.maps["counters"].Lookup(uint32(2), &counter))
	equal(t, "counter", counter, widePerCPU)
	equal(t, "ID of the unchanged map", idOf(s.maps["constant"]), idOf(old.maps["constant"]))
	equal(t, "capacity of the socket map", s.maps["sockets"].MaxEntries(), many+1)
}

func TestFieldsThatSwapPlacesAreNoticed(t *testing.T) {
	dir := newDir(t)
	started(t, dir, 64, 2)
	spec := firstLayout(64)
	spec.Maps["flows"].Key = packed(member("port", unsigned(4)), member("addr", unsigned(4)))
	type swapped struct{ Port, Addr uint32 }
	_, want := flowV1(1)
	equal(t, "flow", dump[swapped, valueV1](t, open(t, dir, spec, 1).maps["flows"])[swapped{1, 0x0a000001}], want)
}

func TestCommitMergesWhatBothProgramsWrote(t *testing.T) {
	dir := newDir(t)
	oldFlows := started(t, dir, 64, 6).maps["flows"]
	s := open(t, dir, secondLayout(64), 2)
	newFlows, want := s.maps["flows"], flows(flowV2, 8)
	writeOld := func(i int, change func(*valueV1)) {
		key, value := flowV1(i)
		change(&value)
		check(t, oldFlows.Put(key, value))
	}
	writeNew := func(i int, bytes uint64) {
		key, value := flowV2(i)
		value.Bytes = bytes
		check(t, newFlows.Put(key, value))
		want[key] = value
	}
	oldKey := func(i int) keyV1 { key, _ := flowV1(i); return key }
	newKey := func(i int) keyV2 { key, _ := flowV2(i); return key }

	writeOld(0, func(v *valueV1) { v.Offset = 50 }) // only the old programs saw a packet
	want[newKey(0)] = valueV2{Offset: 50, Bytes: 1000}
	writeOld(1, func(v *valueV1) { v.Offset, v.Bytes = 51, 1 }) // both did
	writeNew(1, 2)
	want[newKey(1)] = valueV2{Offset: 51, Bytes: 2}
	check(t, oldFlows.Delete(oldKey(2))) // it ended under the old ones
	delete(want, newKey(2))
	check(t, oldFlows.Delete(oldKey(3))) // it ended, and began again under the new ones
	writeNew(3, 3)
	writeOld(4, func(v *valueV1) { v.Bytes++ }) // it ended under the new ones
	check(t, newFlows.Delete(newKey(4)))
	delete(want, newKey(4))
	writeOld(6, func(*valueV1) {}) // it began under the old ones
	writeOld(7, func(*valueV1) {}) // it began under both
	writeNew(7, 7)

	equal(t, "lost", commit(t, s).Lost, nil)
	equal(t, "flows", dump[keyV2, valueV2](t, newFlows), want)
}

func TestWhatDoesNotFitIsCounted(t *testing.T) {
	t.Run("smaller maps", func(t *testing.T) {
		dir := newDir(t)
		old := started(t, dir, 4096, 100)
		for i := range 100 {
			key, _ := flowV1(i)
			check(t, errors.Join(old.maps["pins"].Put(key, uint32(1)), old.maps["ranges"].Put(prefixOf(i), uint32(1)),
				old.maps["links"].Put(uint32(i), uint32(1))))
		}
		s := open(t, dir, firstLayout(60), 1)
		report := commit(t, s)
		pins := len(dump[keyV1, uint32](t, s.maps["pins"]))
		equal(t, "migrated", report.Migrated, map[string]int{"flows": 60, "ranges": 60, "links": 60, "pins": pins})
		equal(t, "lost", report.Lost, map[string]int{"flows": 40, "ranges": 40, "links": 40, "pins": 100 - pins})
	})
	t.Run("narrower field", func(t *testing.T) {
		dir := newDir(t)
		check(t, started(t, dir, 64, 3).maps["flows"].Put(keyV1{Port: 1 << 16}, valueV1{}))
		s := open(t, dir, secondLayout(64), 2)
		equal(t, "lost", commit(t, s).Lost, map[string]int{"flows": 1})
		equal(t, "flows", dump[keyV2, valueV2](t, s.maps["flows"]), flows(flowV2, 3))
	})
	t.Run("keys that become one", func(t *testing.T) {
		dir := newDir(t)
		check(t, started(t, dir, 64, 3).maps["flows"].Put(keyV1{Addr: 9, Port: 1}, valueV1{}))
		spec := firstLayout(64)
		spec.Maps["flows"].Key = packed(member("zone", unsigned(4)), member("port", unsigned(4)))
		equal(t, "lost", commit(t, open(t, dir, spec, 2)).Lost, map[string]int{"flows": 1})
	})
}

func TestRollbackStartsAfreshAndCountsTheLoss(t *testing.T) {
	dir := newDir(t)
	started(t, dir, 64, 10)
	newer := open(t, dir, secondLayout(64), 2)
	commit(t, newer)
	check(t, newer.maps["constant"].Put(uint32(1), uint32(1)))

	s := open(t, dir, firstLayout(64), 1)
	check(t, newer.maps["flows"].Put(flowV2(10)))
	equal(t, "report", commit(t, s), Report{Found: 2, Newer: true, Lost: map[string]int{"flows": 11, "constant": 1}})
	equal(t, "flows", dump[keyV1, valueV1](t, s.maps["flows"]), nil)
	equal(t, "the map that looks unchanged", dump[uint32, uint32](t, s.maps["constant"]), nil)
	equal(t, "pins", pinnedNames(t, dir), []string{"3-v1", "current"})
}

func TestAWitnessSeesLostValuesInItsOwnLayout(t *testing.T) {
	witnessed := func(t *testing.T, s *Store) (bytes []uint32) {
		_, err := s.Commit(func(name string, data []byte) {
			var value valueV1
			if _, err := binary.Decode(data, binary.NativeEndian, &value); err == nil && name == "flows" {
				bytes = append(bytes, value.Bytes)
			}
		})
		check(t, err)
		return bytes
	}
	t.Run("rollback", func(t *testing.T) {
		dir := newDir(t)
		started(t, dir, 64, 3)
		commit(t, open(t, dir, secondLayout(64), 2))
		lost := witnessed(t, open(t, dir, firstLayout(64), 1))
		equal(t, "lost", slices.Sorted(slices.Values(lost)), []uint32{1000, 1001, 1002})
	})
	t.Run("smaller map", func(t *testing.T) {
		dir := newDir(t)
		started(t, dir, 64, 5)
		s := open(t, dir, firstLayout(3), 1)
		all := witnessed(t, s)
		for _, kept := range dump[keyV1, valueV1](t, s.maps["flows"]) {
			all = append(all, kept.Bytes)
		}
		equal(t, "lost and kept", slices.Sorted(slices.Values(all)), []uint32{1000, 1001, 1002, 1003, 1004})
	})
}

func TestUncommittedGenerationCountsOnlyIfAttached(t *testing.T) {
	for _, attached := range []bool{true, false} {
		t.Run(fmt.Sprint("attached=", attached), func(t *testing.T) {
			dir := newDir(t)
			old := started(t, dir, 64, 3)
			dead := open(t, dir, secondLayout(64), 2)
			check(t, dead.PinProgram("explain", programUsing(t, dead.maps["flows"])))
			check(t, old.maps["flows"].Put(flowV1(3)))
			check(t, dead.maps["flows"].Put(flowV2(4)))
			want := flows(flowV2, 4)
			if attached {
				programUsing(t, dead.maps["flows"])
				want = flows(flowV2, 5)
			}
			check(t, dead.Close())

			s := open(t, dir, secondLayout(64), 2)
			equal(t, "lost", commit(t, s).Lost, nil)
			equal(t, "flows", dump[keyV2, valueV2](t, s.maps["flows"]), want)
			equal(t, "number of pins", len(pinnedNames(t, dir)), 2)
		})
	}
}

func TestAFailedSuccessorLeavesTheGenerationOfAnOwnerThatHasNotStarted(t *testing.T) {
	dir := newDir(t)
	check(t, started(t, dir, 64, 3).Close())
	owner := open(t, dir, secondLayout(64), 2)
	check(t, open(t, dir, secondLayout(64), 3).Close())
	commit(t, owner)
	equal(t, "pins", pinnedNames(t, dir), []string{"2-v2", "current"})
}

func TestFailedOpenLeavesTheCurrentGeneration(t *testing.T) {
	dir := newDir(t)
	started(t, dir, 64, 3)
	spec := secondLayout(64)
	spec.Maps["ranges"].Flags = 0 // a trie cannot be preallocated
	if _, err := Open(dir, spec, 2); err == nil || !strings.Contains(err.Error(), "map ranges") {
		t.Fatalf("got %v, want an error that names the map", err)
	}
	equal(t, "pins", pinnedNames(t, dir), []string{"1-v1", "current"})
}

const churnVariable = "STORE_TEST_CHURN"

// churn migrates back and forth until it is killed.
func churn(dir string) {
	fmt.Println("started")
	for range 10000 {
		for _, spec := range []*ebpf.CollectionSpec{secondLayout(64), firstLayout(128), firstLayout(128)} {
			s, err := Open(dir, spec, 1)
			if err == nil {
				_, err = s.Commit(nil)
			}
			if err != nil {
				log.Fatal(err)
			}
			_ = s.Close()
		}
	}
	os.Exit(1)
}

func TestKillAtAnyPointIsRepaired(t *testing.T) {
	dir := newDir(t)
	check(t, started(t, dir, 64, 20).Close())
	random := rand.New(rand.NewPCG(1, 1))
	interrupted := 0
	for round := 0; round < 30 || interrupted == 0 && round < 300; round++ {
		child := exec.CommandContext(t.Context(), "/proc/self/exe")
		child.Env, child.Stderr = append(os.Environ(), churnVariable+"="+dir), os.Stderr
		output, err := child.StdoutPipe()
		check(t, errors.Join(err, child.Start()))
		bufio.NewScanner(output).Scan()
		time.Sleep(time.Duration(random.Int64N(int64(10 * time.Millisecond))))
		check(t, child.Process.Kill())
		_ = child.Wait()
		if child.ProcessState.Exited() {
			t.Fatal("a start after a kill failed")
		}
		if len(pinnedNames(t, dir)) > 2 {
			interrupted++
		}
	}
	if interrupted == 0 {
		t.Error("no kill fell inside a migration")
	}
	s := open(t, dir, secondLayout(64), 1)
	equal(t, "lost", commit(t, s).Lost, nil)
	equal(t, "flows", dump[keyV2, valueV2](t, s.maps["flows"]), flows(flowV2, 20))
	equal(t, "number of pins", len(pinnedNames(t, dir)), 2)
}

func TestOpenCurrentSeesOnlyWhatIsCommitted(t *testing.T) {
	dir := newDir(t)
	s := open(t, dir, firstLayout(64), 1)
	check(t, s.PinProgram("explain", programUsing(t, s.maps["flows"])))
	if _, err := OpenCurrent(dir, 1); !errors.Is(err, ErrNoState) {
		t.Fatalf("before Commit: got %v, want ErrNoState", err)
	}
	commit(t, s)
	open(t, dir, secondLayout(64), 2)

	current, err := OpenCurrent(dir, 1)
	check(t, err)
	equal(t, "ID of flows", idOf(current.Maps["flows"]), idOf(s.maps["flows"]))
	equal(t, "type of the program", current.Programs["explain"].Type(), ebpf.SchedCLS)
	check(t, current.Close())
	if _, err := OpenCurrent(dir, 2); !errors.Is(err, ErrVersion) {
		t.Errorf("another version: got %v, want ErrVersion", err)
	}
}

func TestRemoveTakesOnlyItsOwnNamespace(t *testing.T) {
	dir := newDir(t)
	other := filepath.Join(filepath.Dir(dir), "1")
	commit(t, open(t, dir, secondLayout(64), 99))
	started(t, other, 64, 1)

	check(t, errors.Join(Remove(dir), Remove(dir)))
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the directory is still there: %v", err)
	}
	if !slices.Contains(pinnedNames(t, other), currentLink) {
		t.Error("another namespace lost its state")
	}
	check(t, Remove(other))
	if _, err := os.Stat(filepath.Dir(dir)); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the shared directory is still there: %v", err)
	}
}

func TestDirNeedsBPFFS(t *testing.T) {
	for _, path := range []string{t.TempDir(), filepath.Join(t.TempDir(), "missing")} {
		if _, err := Dir(path); !errors.Is(err, ErrNoBPFFS) || !strings.Contains(err.Error(), "mount -t bpf bpf "+path) {
			t.Errorf("got %v, want ErrNoBPFFS with the command to run", err)
		}
	}
}
