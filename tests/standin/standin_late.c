// A stand-in for any driver that takes its number as it loads. It has the name that it is given,
// and one node, /dev/late, which does nothing.
#include <linux/device.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>

static char *name = "late";
module_param(name, charp, 0444);

// Whether it takes a minor of the misc major, and not a major of its own.
static bool misc;
module_param(misc, bool, 0444);

static const struct file_operations operations = {.owner = THIS_MODULE};

static char *node_name(const struct device *device, umode_t *mode)
{
	if (mode)
		*mode = 0666;
	return NULL;
}

static const struct class node_class = {.name = "standin_late", .devnode = node_name};
static struct miscdevice misc_node = {
	.minor = MISC_DYNAMIC_MINOR, .fops = &operations, .nodename = "late", .mode = 0666};
static int major;

static int __init start(void)
{
	int error;

	misc_node.name = name;
	if (misc)
		return misc_register(&misc_node);
	error = class_register(&node_class);
	if (error)
		return error;
	major = register_chrdev(0, name, &operations);
	if (major < 0) {
		class_unregister(&node_class);
		return major;
	}
	device_create(&node_class, NULL, MKDEV(major, 0), NULL, "late");
	return 0;
}

static void __exit stop(void)
{
	if (misc) {
		misc_deregister(&misc_node);
		return;
	}
	device_destroy(&node_class, MKDEV(major, 0));
	unregister_chrdev(major, name);
	class_unregister(&node_class);
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("rdmashim's stand-in for a driver that loads late");
MODULE_LICENSE("Dual MIT/GPL");
