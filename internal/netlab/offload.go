package netlab

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ethtoolValue is the kernel's struct ethtool_value.
type ethtoolValue struct{ command, data uint32 }

// ethtoolRequest is the kernel's struct ifreq, holding a pointer.
type ethtoolRequest struct {
	name  [unix.IFNAMSIZ]byte
	value *ethtoolValue
	_     [16]byte
}

// SetOffloads switches a link's checksum and segmentation offloads. With them
// on, a veth carries oversized packets and nobody computes or checks a checksum.
func (ns *Namespace) SetOffloads(name string, on bool) error {
	err := ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for _, command := range []uint32{unix.ETHTOOL_STXCSUM, unix.ETHTOOL_SRXCSUM, unix.ETHTOOL_SSG,
			unix.ETHTOOL_STSO, unix.ETHTOOL_SGSO} {
			if err := setFeature(fd, name, command, on); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("set the offloads of link %s in %s: %w", name, ns.name, err)
	}
	return nil
}

func setFeature(fd int, link string, command uint32, on bool) error {
	request := ethtoolRequest{value: &ethtoolValue{command: command}}
	copy(request.name[:unix.IFNAMSIZ-1], link)
	if on {
		request.value.data = 1
	}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	// EOPNOTSUPP is harmless: a link that cannot change a feature does not use it either. A bridge's receive checksum
	// is an example.
	if errno != 0 && errno != unix.EOPNOTSUPP {
		return errno
	}
	return nil
}
